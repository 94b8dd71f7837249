// PagedCache against a plain read of its bytes, against the caller's own tensors, and against
// itself.
#include <benchmark/benchmark.h>
#include <flashway/paged_cache.h>

#include "contest.h"
#include "machine.h"

namespace flashway::bench {
namespace {

constexpr Index kv_heads = 8;
constexpr Index dim = 128;
constexpr std::array type_names{"f32", "bf16", "f16", "int8", "int4"};

std::string name_of(CacheType type) { return type_names[static_cast<std::size_t>(type)]; }

struct Serving {
  CacheType type = CacheType::bf16;
  Index keys = 16384;
  Index group = 4;
  Index queries = 1;
  Index sequences = 1;
  bool shared = false;  ///< Whether all sequences are forks of the first.
};

/// A filled cache and bf16 queries, as a model of that type has them.
class Server {
 public:
  explicit Server(const Serving& serving)
      : serving_(serving),
        cache_({kv_heads, dim, dim, serving.type, serving.type,
                serving.sequences * (serving.keys + 64)}),
        tokens_(normal_floats(chunk * kv_heads * dim)) {
    for (Index number = 0; number < serving.sequences; ++number) {
      ids_.push_back(serving.shared && number > 0 ? cache_.fork(0) : cache_.add_sequence());
      while (cache_.length(ids_.back()) < serving.keys)
        append(ids_.back(), std::min(chunk, serving.keys - cache_.length(ids_.back())));
    }
    for (const Index id : ids_) append(id, serving.sequences > 1 ? 1 : 0);
    for (const float value :
         normal_floats(serving.sequences * serving.queries * kv_heads * serving.group * dim)) {
      q_.push_back(hwy::BF16FromF32(value));
    }
    out_ = q_;
  }

  void attend() {
    const auto view = [&](std::vector<bf16>& all) {
      return bshd(all.data(), serving_.sequences, serving_.queries, kv_heads * serving_.group, dim);
    };
    cache_.attend<bf16>({view(q_), ids_}, {view(out_)}, Causal{}, {.workspace = &workspace_});
  }

  /// Replaces the first sequence's last tokens.
  double append_again() {
    cache_.roll_back(0, chunk);
    append(0, chunk);
    return static_cast<double>(tokens_.size() * 2 * sizeof(float));
  }

  const PagedCache& cache() const { return cache_; }
  Index bytes() const { return cache_.bytes_used(); }

 private:
  static constexpr Index chunk = 1024;

  void append(Index id, Index count) {
    const auto view = bshd(tokens_.data(), 1, count, kv_heads, dim);
    cache_.append(id, view, view);
  }

  Serving serving_;
  PagedCache cache_;
  std::vector<float> tokens_;
  std::vector<Index> ids_;
  std::vector<bf16> q_, out_;
  Workspace workspace_;
};

/// Counts the numbers of K and V, so that a ratio of two is one of their times.
Side attending(const Serving& serving) {
  return [serving, server = std::make_shared<Server>(serving)] {
    server->attend();
    return static_cast<double>(serving.sequences * serving.keys * kv_heads * 2 * dim);
  };
}

/// The same work on the caller's own token-major tensors.
Side attending_to_tensors(const Serving& serving, Type type) {
  const Shape shape{.heads = kv_heads * serving.group,
                    .keys = serving.keys,
                    .masking = Masking::causal,
                    .queries = serving.queries};
  return [serving, workload = Workload::make(shape, type)] {
    workload->run(Pass::forward);
    return static_cast<double>(serving.keys * kv_heads * 2 * dim);
  };
}

Contest against_a_read(const Serving& serving) {
  const auto server = std::make_shared<Server>(serving);
  const auto bytes = static_cast<double>(server->bytes());
  const auto memory = std::make_shared<detail::Buffer>();
  const std::span all(memory->reserve(server->bytes()), detail::to_size(server->bytes()));
  detail::ask_for_huge_pages(all.data(), server->bytes());
  std::ranges::fill(all, std::byte{1});
  return {[=] {
            server->attend();
            return bytes;
          },
          [memory, all, bytes] {
            plain_read(all);
            return bytes;
          }};
}

/// The bytes are new each time, on both sides.
Contest saving(const Serving& serving) {
  const auto server = std::make_shared<Server>(serving);
  return {[=] { return static_cast<double>(server->cache().save(0).size()); },
          [saved = server->cache().save(0)] {
            std::vector<std::byte> copy = saved;
            benchmark::DoNotOptimize(copy);
            return static_cast<double>(copy.size());
          }};
}

/// Both sides write to memory that they have used before.
Contest loading(const Serving& serving) {
  const Server server(serving);
  const auto saved = std::make_shared<std::vector<std::byte>>(server.cache().save(0));
  const auto cache = std::make_shared<PagedCache>(server.cache().config());
  const auto copy = std::make_shared<std::vector<std::byte>>(*saved);
  return {[=] {
            cache->release(cache->load(*saved));
            return static_cast<double>(saved->size());
          },
          [=] {
            std::memcpy(copy->data(), saved->data(), saved->size());
            return static_cast<double>(saved->size());
          }};
}

}  // namespace

void add_paged() {
  using enum CacheType;
  constexpr Index keys_of_256_mib = 65536;  // In bf16.
  for (const Index group : {1, 3, 4, 6}) {
    const std::string name = "/group_" + std::to_string(group);
    for (const CacheType type : {bf16, int8}) {
      add_contest(
          "paged/read/" + name_of(type) + name, "GB/s", "of_plain_read",
          [=] { return against_a_read({type, keys_of_256_mib * (type == int8 ? 2 : 1), group}); },
          "paged " + name_of(type));
    }
    for (const CacheType type : {int8, int4}) {
      add_contest(
          "paged/quantised/" + name_of(type) + name, "Gnumbers/s", "of_bf16_speed",
          [=] {
            return Contest{attending({type, keys_of_256_mib, group}),
                           attending({bf16, keys_of_256_mib, group})};
          },
          "paged " + name_of(type));
    }
  }
  for (const CacheType type : {bf16, int8, int4}) {
    for (const Index queries : {1, 4}) {
      const Serving serving{.type = type, .keys = 32768, .queries = queries};
      add_contest("paged/tensors/" + name_of(type) + "/queries_" + std::to_string(queries),
                  "Gnumbers/s", "of_bf16_tensors_speed", [=] {
                    return Contest{attending(serving), attending_to_tensors(serving, Type::bf16)};
                  });
    }
  }
  for (const CacheType type : {bf16, int8}) {
    for (const Index queries : {2, 3, 4, 5, 8, 9, 16, 17, 32}) {
      add_contest("paged/steps/" + name_of(type) + "/queries_" + std::to_string(queries),
                  "Gnumbers/s", "of_one_fewer_speed", [=] {
                    return Contest{attending({.type = type, .queries = queries}),
                                   attending({.type = type, .queries = queries - 1})};
                  });
    }
  }
  for (const CacheType type : {bf16, f16, int8}) {
    const Serving prompt{.type = type, .keys = 2048, .queries = 2048};
    add_contest("paged/prefill/" + name_of(type), "Gnumbers/s", "of_tensors_speed", [=] {
      return Contest{attending(prompt),
                     attending_to_tensors(prompt, type == f16 ? Type::f16 : Type::bf16)};
    });
    add_contest("paged/append/" + name_of(type), "GB/s", "of_plain_read", [=] {
      const auto server = std::make_shared<Server>(prompt);
      return Contest{[=] { return server->append_again(); },
                     against_a_read({.type = type}).yardstick};
    });
  }
  for (const CacheType type : {bf16, int4}) {
    for (const Index keys : {2000, 32000}) {
      const std::string name = name_of(type) + "/keys_" + std::to_string(keys);
      add_contest("paged/save/" + name, "GB/s", "of_plain_copy",
                  [=] { return saving({type, keys}); });
      add_contest("paged/load/" + name, "GB/s", "of_plain_copy",
                  [=] { return loading({type, keys}); });
    }
  }
  for (const CacheType type : {f32, bf16, int8}) {
    for (const Index group : {1, 4}) {
      add_contest("paged/prefix/" + name_of(type) + "/group_" + std::to_string(group), "Gnumbers/s",
                  "of_unshared_speed", [=] {
                    return Contest{attending({type, 4096, group, 1, 32, true}),
                                   attending({type, 4096, group, 1, 32, false})};
                  });
    }
  }
}

}  // namespace flashway::bench

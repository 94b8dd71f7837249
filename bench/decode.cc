// Decoding against a plain read of the same bytes, and from 1 query to 64.
#include "contest.h"
#include "machine.h"

namespace flashway::bench {
namespace {

double cache_bytes(const Workload& workload) {
  double bytes = 0;
  for (const auto part : workload.cache()) bytes += static_cast<double>(part.size());
  return bytes;
}

Side bytes_decoded(const std::shared_ptr<Workload>& workload) {
  return [=] {
    workload->run(Pass::forward);
    return cache_bytes(*workload);
  };
}

void add_against_read(const std::string& name, const Shape& shape, Type type,
                      const std::string& group = "") {
  add_contest(
      "decode/" + name + "/" + name_of(type), "GB/s", "of_plain_read",
      [=] {
        const auto workload = Workload::make(shape, type);
        const auto page_bytes = [=](std::size_t all) {
          return all / detail::to_size(shape.keys) * detail::to_size(shape.page_size);
        };
        return Contest{bytes_decoded(workload), [=] {
                         for (const auto part : workload->cache())
                           plain_read(part, page_bytes(part.size()));
                         return cache_bytes(*workload);
                       }};
      },
      group);
}

}  // namespace

void add_decode() {
  for (const Type type : {Type::f32, Type::bf16, Type::f16}) {
    add_against_read("suite", suite_shape("decode"), type);
    Shape large = suite_shape("decode");
    large.keys = type == Type::f32 ? 65536 : 131072;  // 512 MiB
    add_against_read("large", large, type);
    Shape paged = large;
    paged.page_size = 16;
    add_against_read("pages_of_16", paged, type);
    add_contest("decode/paged_vs_plain/" + name_of(type), "GB/s", "of_unpaged_speed", [=] {
      return Contest{bytes_decoded(Workload::make(paged, type)),
                     bytes_decoded(Workload::make(large, type))};
    });
    large.head_major = true;
    add_against_read("head_major", large, type);
  }

  // Engines keep a list of cells for each sequence, which is a table of one-token pages.
  for (const bool shuffled : {false, true}) {
    for (const Index queries : {1, 128}) {
      for (const Shape& plain : {Shape{"smollm2", 1, 9, 3, 4096, 64, Masking::none, 0, queries},
                                 Shape{"llama", 1, 32, 8, 4096, 128, Masking::none, 0, queries}}) {
        Shape paged = plain;
        paged.page_size = 1;
        paged.shuffled = shuffled;
        add_contest(std::string("decode/pages_of_1/") + (shuffled ? "shuffled/" : "in_order/") +
                        plain.name + "_" + std::to_string(queries) + "_queries",
                    "GB/s", "of_unpaged_speed", [=] {
                      return Contest{bytes_decoded(Workload::make(paged, Type::f16)),
                                     bytes_decoded(Workload::make(plain, Type::f16))};
                    });
      }
    }
  }

  for (const bool head_major : {false, true}) {
    const std::string layout = head_major ? "head_major" : "token_major";
    for (const Index group : {1, 3, 4, 6}) {
      const Shape shape{.heads = 8 * group, .keys = 65536, .queries = 1, .head_major = head_major};
      add_against_read("groups/" + layout + "_" + std::to_string(group), shape, Type::bf16, layout);
    }
  }

  for (const Index heads : {16, 128}) {
    const Shape latent{.heads = heads,
                       .kv_heads = 1,
                       .keys = 16384,
                       .dim = 576,
                       .v_dim = 512,
                       .queries = 1,
                       .latent = true};
    add_contest("decode/latent_" + std::to_string(heads) + "_heads/bf16", "GFLOP/s", "of_f32_peak",
                [=] {
                  const auto workload = Workload::make(latent, Type::bf16);
                  const double operations = workload->operations(Pass::forward);
                  return Contest{operations_of(workload),
                                 [=] { return multiply_add_at_peak(operations, false); }};
                });
  }

  // A cliff would show as a step in the time from one count to the next.
  for (const Index queries : {2, 3, 4, 5, 6, 7, 8, 9, 12, 16, 17, 32, 33, 64}) {
    add_contest("decode/queries_" + std::to_string(queries), "GB/s", "of_one_fewer_speed", [=] {
      Shape shape = suite_shape("decode");
      shape.masking = Masking::causal;
      shape.queries = queries;
      const Side subject = bytes_decoded(Workload::make(shape, Type::f32));
      shape.queries = queries - 1;
      return Contest{subject, bytes_decoded(Workload::make(shape, Type::f32))};
    });
  }
}

}  // namespace flashway::bench

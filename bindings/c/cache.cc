// The C interface's paged cache.
#include "arguments.h"
#include "flashway/paged/calls.h"
#include "flashway/paged/load.h"
#include "flashway/paged/save.h"
#include "status.h"

namespace fw = flashway;
namespace c = flashway::c;
namespace detail = flashway::detail;

struct flashway_cache {  // NOLINT(readability-identifier-naming): C's name.
  detail::HeldSequences held;
};

namespace {

fw::CacheType cache_type_of(const char* name, int64_t type) {
  if (type == FLASHWAY_I4) return fw::CacheType::int4;
  c::require(FLASHWAY_F32 <= type && type <= FLASHWAY_I8, "the type of the cache's ", name, " is ",
             type,
             "; expected FLASHWAY_F32, FLASHWAY_BF16, FLASHWAY_F16, FLASHWAY_I8 or FLASHWAY_I4");
  return static_cast<fw::CacheType>(type);
}

/// Calls work(HeldSequences&), which is as const as the cache.
template <class Cache, class Work>
flashway_status with(Cache* cache, const Work& work) {
  return c::guarded([&] { work(c::not_null("the cache", cache).held); });
}

detail::Tensor tokens_of(const char* name, const flashway_tensor* tensor) {
  return c::tensor_of(name, c::not_null(name, tensor));
}

void give(int64_t value, int64_t* place) {
  if (place != nullptr) *place = value;
}

}  // namespace

flashway_status flashway_cache_create(const flashway_cache_config* config, flashway_cache** cache) {
  return c::guarded([&] {
    const flashway_cache_config given = c::read_struct("config", config);
    flashway_cache*& target = c::not_null("the place for the cache", cache);
    fw::PagedCacheConfig settings{given.kv_heads,
                                  given.dim,
                                  given.v_dim,
                                  cache_type_of("keys", given.keys),
                                  cache_type_of("values", given.values),
                                  given.max_tokens,
                                  given.window};
    if (given.roll_back_depth != 0) settings.roll_back_depth = given.roll_back_depth;
    target = new flashway_cache{detail::HeldSequences(settings)};
  });
}

flashway_status flashway_cache_copy(const flashway_cache* cache, flashway_cache** copy) {
  return with(cache, [&](auto& held) {
    flashway_cache*& target = c::not_null("the place for the copy", copy);
    target = new flashway_cache{held};
  });
}

void flashway_cache_free(flashway_cache* cache) { delete cache; }

flashway_status flashway_cache_add_sequence(flashway_cache* cache, int64_t* sequence) {
  return with(cache, [&](auto& held) {
    int64_t& id = c::not_null("the place for the id", sequence);
    id = held.add({});
  });
}

flashway_status flashway_cache_fork(flashway_cache* cache, int64_t sequence, int64_t* copy) {
  return with(cache, [&](auto& held) {
    int64_t& id = c::not_null("the place for the id", copy);
    id = held.add(held[sequence]);
  });
}

flashway_status flashway_cache_release(flashway_cache* cache, int64_t sequence) {
  return with(cache, [&](auto& held) { held.release(sequence); });
}

flashway_status flashway_cache_roll_back(flashway_cache* cache, int64_t sequence, int64_t tokens) {
  return with(cache, [&](auto& held) { held.roll_back(sequence, tokens); });
}

flashway_status flashway_cache_keep(flashway_cache* cache, int64_t sequence, int64_t from,
                                    flashway_ints numbers) {
  return with(cache,
              [&](auto& held) { held.keep(sequence, from, c::ints_of("numbers", numbers)); });
}

flashway_status flashway_cache_append(flashway_cache* cache, flashway_ints sequences,
                                      flashway_ints counts, const flashway_tensor* k,
                                      const flashway_tensor* v, const flashway_options* options) {
  return with(cache, [&](auto& held) {
    c::Settings settings(options);
    detail::append_tokens(held, c::ints_of("sequences", sequences),
                          c::optional_ints_of("counts", counts), tokens_of("k", k),
                          tokens_of("v", v), settings.threads.if_asked_for());
  });
}

flashway_status flashway_cache_attend(const flashway_cache* cache, flashway_ints sequences,
                                      flashway_ints counts, const flashway_inputs* inputs,
                                      const flashway_outputs* outputs,
                                      const flashway_options* options) {
  return with(cache, [&](auto& held) {
    c::Settings settings(options);
    const detail::Call call = c::call_of(c::read(inputs), c::read(outputs), settings);
    detail::attend_to_cache(held, c::ints_of("sequences", sequences),
                            c::optional_ints_of("counts", counts), call, settings.mask());
  });
}

flashway_status flashway_cache_weights(const flashway_cache* cache, flashway_ints sequences,
                                       flashway_ints counts, const flashway_inputs* inputs,
                                       const float* lse, const flashway_tensor* weights,
                                       const flashway_options* options) {
  return with(cache, [&](auto& held) {
    c::Settings settings(options);
    const detail::PairTensor result = c::weights_of(weights);
    detail::attend_to_cache(held, c::ints_of("sequences", sequences),
                            c::optional_ints_of("counts", counts),
                            c::logits_of(c::read(inputs), lse, settings), settings.mask(), &result);
  });
}

flashway_status flashway_cache_read(const flashway_cache* cache, int64_t sequence, int64_t from,
                                    const flashway_tensor* k, const flashway_tensor* v) {
  return with(cache, [&](auto& held) {
    detail::read_tokens(held, sequence, from, tokens_of("k", k), tokens_of("v", v));
  });
}

flashway_status flashway_cache_save(const flashway_cache* cache, int64_t sequence, void* bytes,
                                    int64_t capacity, int64_t* size) {
  return with(cache, [&](auto& held) {
    detail::CacheWriter writer(held, sequence);
    int64_t& needed = c::not_null("the place for the size", size);
    if (bytes != nullptr || capacity != 0)
      writer.write_to({static_cast<std::byte*>(bytes), capacity});
    needed = writer.size();
  });
}

flashway_status flashway_cache_load(flashway_cache* cache, const void* bytes, int64_t size,
                                    int64_t* sequence) {
  return with(cache, [&](auto& held) {
    int64_t& id = c::not_null("the place for the id", sequence);
    id = detail::CacheReader(held, {static_cast<const std::byte*>(bytes), size}).add_sequence();
  });
}

flashway_status flashway_cache_length(const flashway_cache* cache, int64_t sequence,
                                      int64_t* length, int64_t* first_held) {
  return with(cache, [&](auto& held) {
    give(held[sequence].length, length);
    give(held[sequence].first_token(), first_held);
  });
}

flashway_status flashway_cache_usage(const flashway_cache* cache, int64_t* free_tokens,
                                     int64_t* bytes_used) {
  return with(cache, [&](auto& held) {
    give(held.pool().free_tokens(), free_tokens);
    give(held.pool().bytes_used(), bytes_used);
  });
}

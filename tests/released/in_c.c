/* The C interface: a masked call, a refusal and a paged cache. */
#include <flashway/c_api.h>
#include <stdio.h>
#include <string.h>

#define CHECK(condition) \
  if (!(condition)) return printf("line %d: %s\n", __LINE__, flashway_last_error()), 1

static flashway_tensor column(const float* data, int64_t tokens) {
  return flashway_contiguous(data, FLASHWAY_F32, 1, tokens, 1, 1);
}

int main(void) {
  /* The queries are 0, so the visible keys weigh the same. */
  const float zeros[2] = {0, 0}, ones[2] = {1, 1}, v[2] = {1, 3};
  float out[2], lse[2], d_v[2];
  flashway_mask* causal = NULL;
  CHECK(flashway_mask_causal(&causal) == FLASHWAY_OK);
  const flashway_inputs in = {
      .size = sizeof in, .q = column(zeros, 2), .k = column(ones, 2), .v = column(v, 2)};
  const flashway_outputs result = {.size = sizeof result, .out = column(out, 2), .lse = lse};
  const flashway_gradients d = {.size = sizeof d, .out = column(ones, 2), .v = column(d_v, 2)};
  flashway_options options = {.size = sizeof options, .mask = causal, .threads = 1};
  CHECK(flashway_forward(&in, &result, &options) == FLASHWAY_OK && out[0] == 1 && out[1] == 2);
  CHECK(flashway_backward(&in, &result, &d, &options) == FLASHWAY_OK);
  CHECK(d_v[1] > 0.499f && d_v[1] < 0.501f);
  options.soft_cap = -1;
  CHECK(flashway_forward(&in, &result, &options) == FLASHWAY_INVALID_ARGUMENT);
  CHECK(strstr(flashway_last_error(), "soft_cap") != NULL);
  flashway_mask_free(causal);

  const flashway_cache_config config = {.size = sizeof config, .kv_heads = 1, .dim = 1,
                                        .keys = FLASHWAY_BF16, .values = FLASHWAY_BF16,
                                        .max_tokens = 64};
  flashway_cache* cache = NULL;
  int64_t ids[2];
  const flashway_ints first = {ids, FLASHWAY_I64, 1}, second = {ids + 1, FLASHWAY_I64, 1}, none = {0};
  const flashway_inputs step = {.size = sizeof step, .q = column(zeros, 1)};
  const flashway_outputs next = {.size = sizeof next, .out = column(out, 1)};
  CHECK(flashway_cache_create(&config, &cache) == FLASHWAY_OK);
  CHECK(flashway_cache_add_sequence(cache, ids) == FLASHWAY_OK);
  CHECK(flashway_cache_add_sequence(cache, ids + 1) == FLASHWAY_OK);
  CHECK(flashway_cache_append(cache, first, none, &in.k, &in.v, NULL) == FLASHWAY_OK);
  CHECK(flashway_cache_attend(cache, first, none, &step, &next, NULL) == FLASHWAY_OK && out[0] == 2);
  CHECK(flashway_cache_append(cache, second, none, &in.k, &in.v, NULL) == FLASHWAY_CACHE_FULL);
  flashway_cache_free(cache);
  puts("the C calls hold");
  return 0;
}

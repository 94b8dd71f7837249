/* Causal attention over two packed documents, forward and backward, from C. */
#include <flashway/c_api.h>
#include <stdio.h>
#include <stdlib.h>

static void or_exit(flashway_status status) {
  if (status == FLASHWAY_OK) return;
  fprintf(stderr, "%s\n", flashway_last_error());
  exit(1);
}

/* Four tokens, with one head of size 1. */
static flashway_tensor column(const float* data) {
  return flashway_contiguous(data, FLASHWAY_F32, 1, 4, 1, 1);
}

int main(void) {
  const float zeros[4] = {0};
  const float ones[4] = {1, 1, 1, 1};
  const float v[4] = {1, 2, 3, 4};
  const int32_t documents[4] = {0, 0, 1, 1};
  float out[4];
  float lse[4];
  float d_v[4];

  const flashway_ints ids = {documents, FLASHWAY_I32, 4};
  flashway_mask* causal = NULL;
  flashway_mask* segments = NULL;
  flashway_mask* both = NULL;
  or_exit(flashway_mask_causal(&causal));
  or_exit(flashway_mask_segments(ids, ids, FLASHWAY_PADDING_NEGATIVE, &segments));
  or_exit(flashway_mask_and(causal, segments, &both));
  flashway_mask_free(causal);
  flashway_mask_free(segments);

  const flashway_inputs in = {
      .size = sizeof in, .q = column(zeros), .k = column(ones), .v = column(v)};
  const flashway_outputs result = {.size = sizeof result, .out = column(out), .lse = lse};
  const flashway_gradients d = {.size = sizeof d, .out = column(ones), .v = column(d_v)};
  const flashway_options options = {.size = sizeof options, .mask = both};
  or_exit(flashway_forward(&in, &result, &options));
  or_exit(flashway_backward(&in, &result, &d, &options));
  flashway_mask_free(both);

  printf("out %g %g %g %g, dV %g %g %g %g\n", out[0], out[1], out[2], out[3], d_v[0], d_v[1],
         d_v[2], d_v[3]);
  return 0;
}

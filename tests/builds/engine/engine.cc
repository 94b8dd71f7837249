#include <cstdlib>
#include <cstring>

#define check(condition) ((condition) ? void() : std::abort())

#include <flashway/c_api.h>

int main() {
  const float zeros[2] = {};
  const float v[2] = {1, 2};
  float out = 0;
  flashway_inputs in{};
  in.size = sizeof in;
  in.q = flashway_contiguous(zeros, FLASHWAY_F32, 1, 1, 1, 1);
  in.k = flashway_contiguous(zeros, FLASHWAY_F32, 1, 2, 1, 1);
  const flashway_outputs result{sizeof result, flashway_contiguous(&out, FLASHWAY_F32, 1, 1, 1, 1),
                                nullptr};
  check(flashway_forward(&in, &result, nullptr) == FLASHWAY_INVALID_ARGUMENT);
  check(std::strstr(flashway_last_error(), "v has head size 0") != nullptr);

  in.v = flashway_contiguous(v, FLASHWAY_F32, 1, 2, 1, 1);
  check(flashway_forward(&in, &result, nullptr) == FLASHWAY_OK && out == 1.5f);
}

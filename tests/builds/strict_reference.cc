// Built for AVX-512 at -O3, where g++ 12 is quick to warn about Eigen's reductions.
#include <flashway/reference.h>

bool is_right(const flashway::Inputs<float>& in, const flashway::Outputs<const float>& result,
              const flashway::Gradients<float>& d) {
  return flashway::reference::check_backward(in, result, d, flashway::Full()).ok();
}

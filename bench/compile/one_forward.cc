// The file whose compile time is measured: one header-only call.
#include <flashway/flashway.h>

void attend(const flashway::Inputs<float>& in, const flashway::Outputs<float>& result) {
  flashway::forward(in, result, flashway::Causal{});
}

// The one source file of flashway::compiled.
#include "flashway/cpu/definitions.h"

namespace flashway::detail {

template Engine select_engine<float>();
template Engine select_engine<bf16>();
template Engine select_engine<f16>();

}  // namespace flashway::detail

// The attention of flashway::compiled and flashway::kernels.
#include "flashway/cpu/definitions.h"
#include "flashway/cpu/page_definitions.h"

namespace flashway::detail {

template void run_forward<void>(const Call&, const ErasedMask&);
template void run_forward<float>(const Call&, const ErasedMask&);
template void run_forward<bf16>(const Call&, const ErasedMask&);
template void run_forward<f16>(const Call&, const ErasedMask&);

template void run_weights<void>(const Call&, const PairTensor&, const ErasedMask&);
template void run_weights<float>(const Call&, const PairTensor&, const ErasedMask&);
template void run_weights<bf16>(const Call&, const PairTensor&, const ErasedMask&);
template void run_weights<f16>(const Call&, const PairTensor&, const ErasedMask&);

template void run_backward<>(const Call&, const GradientCall&, const ErasedMask&);

}  // namespace flashway::detail

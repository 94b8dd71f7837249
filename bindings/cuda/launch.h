#pragma once

#include <cuda_runtime_api.h>

#include "helpers.h"

namespace flashway::detail::cudnn {

/// Runs a helper on the GPU, a thread for each of its numbers.
cudaError_t launch(const Helper& helper, cudaStream_t stream);

}  // namespace flashway::detail::cudnn

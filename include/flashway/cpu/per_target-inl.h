// All the code that is compiled for each instruction set. dispatch.h includes this file once for
// each, and nothing else includes it or its parts, so none of them has an include guard.

// Each part uses the ones before it.
// clang-format off
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/tensor_rows-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/cell-inl.h"
#include "flashway/cpu/simd/gemm-inl.h"
#include "flashway/cpu/simd/tile_gemms-inl.h"
#include "flashway/cpu/simd/logits-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/softmax_gradient-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/hadamard-inl.h"
#include "flashway/cpu/simd/kernels-inl.h"
#include "flashway/cpu/simd/centres-inl.h"
#include "flashway/cpu/simd/blocks-inl.h"
#include "flashway/cpu/kv/page_codes-inl.h"
#include "flashway/cpu/kv/page_centres-inl.h"
#include "flashway/cpu/kv/page_tokens-inl.h"
#include "flashway/cpu/matmul/selector-inl.h"
// clang-format on

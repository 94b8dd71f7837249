// A strided array, as the helper kernels see it. They compile for the GPU and for the host alike.
#pragma once

#include <cuda_bf16.h>
#include <cuda_fp16.h>

#include <array>
#include <cstddef>

#include "flashway/index.h"

#ifdef __CUDACC__
#define FLASHWAY_ON_BOTH __host__ __device__
#else
#define FLASHWAY_ON_BOTH
#endif

namespace flashway::detail::cudnn {

enum class Type { f32, bf16, f16, int32, int64 };

constexpr Index bytes_of(Type type) {
  return type == Type::int64 ? 8 : type == Type::f32 || type == Type::int32 ? 4 : 2;
}

using Four = std::array<Index, 4>;

constexpr Index product(const Four& sizes) { return sizes[0] * sizes[1] * sizes[2] * sizes[3]; }

constexpr Four contiguous_strides(const Four& sizes) {
  return {sizes[1] * sizes[2] * sizes[3], sizes[2] * sizes[3], sizes[3], 1};
}

/// The indices of element `number` of a contiguous array.
constexpr Four unravel(Index number, const Four& sizes) {
  const Index row = number / sizes[3], plane = row / sizes[2];
  return {plane / sizes[1], plane % sizes[1], row % sizes[2], number % sizes[3]};
}

/// Of f32, bf16 or f16. An axis of size 1 broadcasts.
struct Array {
  std::byte* data = nullptr;
  Type type = Type::f32;
  Four sizes{}, strides{};

  FLASHWAY_ON_BOTH float load(const Four& at) const {
    if (type == Type::f32) return *element<float>(at);
    return type == Type::bf16 ? __bfloat162float(*element<__nv_bfloat16>(at))
                              : __half2float(*element<__half>(at));
  }

  FLASHWAY_ON_BOTH void store(const Four& at, float value) const {
    if (type == Type::f32) *element<float>(at) = value;
    if (type == Type::bf16) *element<__nv_bfloat16>(at) = __float2bfloat16(value);
    if (type == Type::f16) *element<__half>(at) = __float2half(value);
  }

 private:
  template <class T>
  FLASHWAY_ON_BOTH T* element(const Four& at) const {
    Index offset = 0;
    for (std::size_t axis = 0; axis < 4; ++axis)
      offset += sizes[axis] > 1 ? at[axis] * strides[axis] : 0;
    return reinterpret_cast<T*>(data) + offset;
  }
};

}  // namespace flashway::detail::cudnn

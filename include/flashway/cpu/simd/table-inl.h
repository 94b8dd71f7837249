// All routines of one instruction set. dispatch.h includes this file once for each, and nothing
// else includes it or its parts, so none of them has an include guard.

// Each part uses the ones before it.
// clang-format off
#include "flashway/cpu/simd/vector-inl.h"
#include "flashway/cpu/simd/math-inl.h"
#include "flashway/cpu/simd/pack-inl.h"
#include "flashway/cpu/simd/rows-inl.h"
#include "flashway/cpu/simd/micro_kernel-inl.h"
#include "flashway/cpu/simd/products-inl.h"
#include "flashway/cpu/simd/logits-inl.h"
#include "flashway/cpu/simd/softmax-inl.h"
#include "flashway/cpu/simd/decode-inl.h"
#include "flashway/cpu/simd/integers-inl.h"
#include "flashway/cpu/simd/rotation-inl.h"
#include "flashway/cpu/simd/byte_products-inl.h"
#include "flashway/cpu/simd/page_cells-inl.h"
#include "flashway/cpu/simd/page_products-inl.h"
#include "flashway/cpu/simd/page_tokens-inl.h"
// clang-format on

namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <class Cell, Element T>
inline constexpr ElementRoutines element_routines{&read_rows<T>, &pack<Cell, T>, &all_at_most<T>,
                                                  &write_rows<T>};

template <class Cell>
inline constexpr Routines routines{
    .per_cell = Cell::size,
    .elements = {element_routines<Cell, float>, element_routines<Cell, bf16>,
                 element_routines<Cell, f16>},
    .transpose = &transpose,
    .add_rows = &add_rows,
    .add_to_tensor = &add_to_tensor,
    .dot_rows = &dot_rows<Cell>,
    .dot = &dot<Cell>,
    .sum_over_keys = &sum_over_keys<Cell>,
    .sum_over_lanes = &sum_over_lanes<Cell>,
    .add_mean_of_keys = &add_mean_of_keys<Cell>,
    .spread_diagonals = &spread_diagonals,
    .add_diagonals = &add_diagonals,
    .multiply_tile = &multiply_tile,
    .any_at_most = &any_at_most,
    .hide_by_bias = &hide_by_bias,
    .apply_options = &apply_options,
    .draw_dropout = &draw_dropout,
    .raise_max = &raise_max,
    .weigh = &weigh<Cell>,
    .normalise = &normalise,
    .softmax_gradient = &softmax_gradient<Cell>,
    .decode_dot_bf16 = &decode_dot<Cell, bf16>,
};

inline constexpr std::array<DecodeRoutines, 3> decode_routines{{
    {&decode_dot<FloatCell, float>, &decode_sum<float>},
    {&decode_dot<FloatCell, bf16>, &decode_sum<bf16>},
    {&decode_dot<FloatCell, f16>, &decode_sum<f16>},
}};

template <class Cell>
inline constexpr ByteRoutines byte_routines{&round_rotated<Cell>, &round_values<Cell>,
                                            &byte_dot<Cell>, &byte_sum<Cell>};

/// Its namespace tells the functions below from those of other targets.
struct Target {};

inline constexpr bool has_pairs = HWY_NATIVE_DOT_BF16 != 0 || HWY_TARGET == emulates_bf16_product;

/// A template, so that a target compiles only the routines that it can use.
template <bool HasPairs = has_pairs, bool HasQuads = may_multiply_quads>
Engine engine_of(Target /*target*/) {
  const Routines* for_bf16 = &routines<FloatCell>;
  if constexpr (HasPairs) {
    if (uses_bf16_product(HWY_NATIVE_DOT_BF16 != 0)) for_bf16 = &routines<PairCell>;
  }
  const ByteRoutines* bytes = nullptr;
  if constexpr (HasQuads) {
    if (uses_quads()) bytes = &byte_routines<ByteCell>;
  }
  return {.target = hwy::TargetName(HWY_TARGET),
          .vector_lanes = vector_lanes,
          .floats = &routines<FloatCell>,
          .bf16_pairs = for_bf16,
          .decode = &decode_routines,
          .bytes = bytes};
}

template <class Cell>
constexpr PageRoutines page_routines() {
  if constexpr (Cell::is_integer) {
    return {&round_queries<Cell>, &round_weights<Cell>, &slab_dot<Cell>, &slab_sum<Cell>};
  } else {
    return {nullptr, nullptr, &slab_dot<Cell>, &slab_sum<Cell>};
  }
}

template <class Bytes, class Pairs>
inline constexpr PageEngine page_engine{
    {page_routines<PageCell<FloatCell>>(), page_routines<WidenedPairs>(),
     page_routines<HalfWords>(), page_routines<Bytes>(), page_routines<Nibbles>()},
    page_routines<Pairs>(),
    &rotate,
    &store_token,
    &load_token};

template <bool HasPairs = has_pairs, bool HasQuads = may_multiply_quads>
const PageEngine* page_engine_of(Target /*target*/) {
  using Pairs = std::conditional_t<HasPairs, PageCell<PairCell>, WidenedPairs>;
  if constexpr (HasQuads) {
    if (uses_quads()) return &page_engine<ByteQuads, Pairs>;
  }
  return &page_engine<std::conditional_t<multiplies_quads, ByteQuads, BytePairs>, Pairs>;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE

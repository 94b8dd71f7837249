// The functions behind the public calls. Everything that computes with floats is behind them, so
// flashway::compiled can build it once, with flags of its own.
#pragma once

#include "flashway/detail/arithmetic.h"
#include "flashway/detail/os/float_mode.h"
#include "flashway/detail/sequences.h"

#ifdef FLASHWAY_COMPILED
#define FLASHWAY_ENTRY
#else
#define FLASHWAY_ENTRY inline
#endif

namespace flashway::detail {

/// These throw Error for a bad call, and return what its mask has to fit.
FLASHWAY_ENTRY MaskExtent validate_inputs(const Call& call);
FLASHWAY_ENTRY MaskExtent validate_forward(const Call& call);
FLASHWAY_ENTRY MaskExtent validate_backward(const Call& call, const GradientCall& d);
FLASHWAY_ENTRY MaskExtent validate_weights(const Call& call, const PairTensor& result);
/// What depends on the mask: no query may see a key whose entry in the table names no page.
FLASHWAY_ENTRY void validate_pages(const Call& call, const ErasedMask& mask);

/// The `KV` of the passes below.
template <class K, class V>
using KnownElement = std::conditional_t<Element<K> && std::same_as<K, V>, K, void>;

/// The kinds of matmul that a pass compiles: floats alone, bf16 too, or also the integers.
enum class Reach { floats, bf16, all };

/// What a call with this Q reaches under the default precision.
#ifdef FLASHWAY_COMPILED
template <class T>
inline constexpr Reach default_reach = Reach::all;
#else
template <class T>
inline constexpr Reach default_reach = std::same_as<T, bf16> ? Reach::bf16 : Reach::floats;
#endif

/// These take a call that their own validation has passed. They are templates so that a header-only
/// file compiles only the passes that it calls. A caller that knows the one Element of K and V may
/// pass it as `KV`, which leaves out the kernels for the other types.
template <class KV = void, Reach Reaches = Reach::all>
void run_forward(const Call& call, const ErasedMask& mask);
template <Reach Reaches = Reach::all>
void run_backward(const Call& call, const GradientCall& d, const ErasedMask& mask);
template <class KV = void, Reach Reaches = Reach::all>
void run_weights(const Call& call, const PairTensor& result, const ErasedMask& mask);

/// Converts `from` into `to`, which has its shape, or adds it to that. It allocates nothing.
FLASHWAY_ENTRY void run_copy(const Tensor& from, const Tensor& to, bool add = false);

/// An output and its `lse`.
struct PartialResult {
  Tensor out;
  Span<float> lse;
  Span<float> lse_remainders{};  ///< Optional: see KeyShard.
};

/// Checks its arguments, and only reads `part`.
FLASHWAY_ENTRY void run_merge(const PartialResult& total, const PartialResult& part);

/// What the passes round on this CPU. The weights take forward's arithmetic.
FLASHWAY_ENTRY Arithmetic arithmetic_on_this_cpu(const Call& call, Stage stage);
FLASHWAY_ENTRY Arithmetic forward_arithmetic(const Call& call, const Sequence& sequence);

/// The step to which Precision::int16 rounds a token's finite numbers on this CPU.
FLASHWAY_ENTRY float int16_step(Span<const float> token);

/// Precision::int8 centres a sequence's keys in groups of this many.
inline constexpr Index centred_group_keys = 64;

/// Replaces each key of one such group, [key][channel], by the centre that it gets on this CPU, or
/// by zeros if it gets none.
FLASHWAY_ENTRY void int8_centres(Span<float> keys, Index dim);

FLASHWAY_ENTRY const char* name_of_target();

}  // namespace flashway::detail

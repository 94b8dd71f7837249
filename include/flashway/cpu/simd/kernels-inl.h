// One instruction set's table of kernels.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

template <Element T>
inline constexpr ElementKernels element_kernels{&read_rows<T>, &all_at_most<T>,
                                                &scan_additive_mask<T>, &write_rows<T>};

/// A call with an argument of this type finds the functions of this target's namespace.
struct Target {};

inline const Kernels& kernels_of(Target /*target*/) {
  static const Kernels kernels{
      .target = hwy::TargetName(HWY_TARGET),
      .vector_lanes = vector_lanes,
      .elements = {element_kernels<float>, element_kernels<bf16>, element_kernels<f16>},
      .transpose = &transpose,
      .add_rows = &add_rows,
      .scale_rows = &scale_rows,
      .add_to_tensor = &add_to_tensor,
      .spread_diagonals = &spread_diagonals,
      .add_diagonals = &add_diagonals,
      .multiply_tile = &multiply_tile,
      .any_at_most = &any_at_most,
      .hide_by_bias = &hide_by_bias,
      .apply_options = &apply_options,
      .draw_dropout = &draw_dropout,
      .raise_max = &raise_max,
      .exp_and_sum = &exp_and_sum_as<FloatCell>,
      .finish_softmax = &finish_softmax,
      .normalise = &normalise,
  };
  return kernels;
}

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

// The matmuls on floats, which serve every call on every CPU.

HWY_BEFORE_NAMESPACE();
namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE {

/// A kind of matmul on packed panels, which needs nothing but a cell type like FloatCell.
template <class Cell>
struct PanelMatmul {
  using Forward = PanelForward<Cell>;
  using Backward = PanelBackward<Cell>;

  static MatmulTraits traits(const Call& /*call*/) {
    return {.arithmetic = Arithmetic::all(Cell::rounding), .numbers_per_cell = Cell::size};
  }
};

struct FloatMatmul : without_bf16::PanelMatmul<without_bf16::FloatCell> {
  static constexpr bool is_built = true;
  static bool serves(const Call& /*call*/, bool /*decodes*/) { return true; }
};

}  // namespace flashway::detail::FLASHWAY_BUILD::HWY_NAMESPACE
HWY_AFTER_NAMESPACE();

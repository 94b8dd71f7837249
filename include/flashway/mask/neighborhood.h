#pragma once

#include <algorithm>
#include <array>

#include "flashway/mask/detail/grid_windows.h"

namespace flashway {

/// Positions number the cells of a row-major grid, and a query sees a window around its cell, as
/// in NATTEN. At an edge the window shifts, and so keeps its size. An even one has its extra cell
/// before the query. A token whose position is off the grid sees nothing and is seen by nothing.
struct Neighborhood {
  std::array<Index, 3> grid{};      ///< One to three sizes.
  std::array<Index, 3> window{};    ///< A size for each axis.
  std::array<Index, 3> dilation{};  ///< The step between a window's cells; 1 where it is left out.

  static bool borrows_nothing() { return true; }

  static MaskTraits traits() { return {.reads_head = false}; }

  /// Called by the library at the start of each call.
  detail::GridWindows prepare(const MaskExtent& /*extent*/) const {
    const std::size_t rank = grid[2] != 0 ? 3 : 1 + std::size_t{grid[1] != 0};
    std::array<detail::WindowAxis, 3> axes{};
    for (std::size_t i = 0; i < axes.size(); ++i) {
      const detail::WindowAxis axis{grid[i], window[i], dilation[i] == 0 ? 1 : dilation[i]};
      detail::require(i < rank ? std::min({axis.size, axis.window, axis.dilation}) >= 1 &&
                                     axis.window <= axis.size / axis.dilation
                               : window[i] == 0 && dilation[i] == 0,
                      "axis ", i, " of Neighborhood has the size ", grid[i], ", the window ",
                      window[i], " and the dilation ", axis.dilation,
                      "; expected positive numbers, with window × dilation within the size");
      if (i < rank) axes[i + axes.size() - rank] = axis;
    }
    const Index tokens = detail::checked_product({axes[0].size, axes[1].size, axes[2].size},
                                                 "the grid of Neighborhood");
    detail::require(tokens <= detail::max_position, "the grid of Neighborhood has ", tokens,
                    " cells; expected at most ", detail::max_position);
    return detail::GridWindows(axes);
  }
};

}  // namespace flashway

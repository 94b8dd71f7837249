// What a comparison with the reference finds.
#pragma once

#include <algorithm>
#include <array>
#include <ostream>
#include <string>
#include <vector>

#include "flashway/index.h"

namespace flashway::reference {

/// The largest error in one tensor. In a check that fails, the largest of those that are too large.
struct Difference {
  std::string tensor{};
  /// Infinite where only one side is finite. NaNs and infinities otherwise match each other.
  double error = 0;
  std::array<Index, 4> index{};  ///< In the order of the tensor's axes.
  double got = 0;
  double want = 0;
  double tolerance = 0;  ///< That element's, from check_forward() and check_backward(); else 0.

  /// Whether the error is within the tolerance.
  bool ok() const { return error <= tolerance; }

  friend std::ostream& operator<<(std::ostream& stream, const Difference& d) {
    return stream << d.tensor << ": largest error " << d.error << " at [" << d.index[0] << ", "
                  << d.index[1] << ", " << d.index[2] << ", " << d.index[3] << "], got " << d.got
                  << ", want " << d.want << ", tolerance " << d.tolerance;
  }
};

/// A Difference for each tensor that was checked.
struct Report {
  std::vector<Difference> tensors;

  /// Whether every tensor is within its tolerance.
  bool ok() const {
    return std::all_of(tensors.begin(), tensors.end(), [](const Difference& d) { return d.ok(); });
  }

  friend std::ostream& operator<<(std::ostream& stream, const Report& report) {
    for (const Difference& d : report.tensors)
      stream << (d.ok() ? "ok    " : "WRONG ") << d << '\n';
    return stream;
  }
};

}  // namespace flashway::reference

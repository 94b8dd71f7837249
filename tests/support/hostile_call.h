// Runs a call whose arguments may be wrong in any way.
#pragma once

#include <cstdint>
#include <span>
#include <string>

namespace flashway::test {

struct Verdict {
  bool refused;
  std::string faults;  ///< Empty if the call was refused with nothing written, or was right.
};

/// Runs the call, valid or not, that a fuzzer's bytes describe.
Verdict try_hostile_call(std::span<const std::uint8_t> bytes);

}  // namespace flashway::test

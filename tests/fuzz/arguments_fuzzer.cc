// libFuzzer's target: a call is either refused with nothing written, or matches the reference.
#include <cstdlib>
#include <iostream>

#include "support/hostile_call.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string faults = flashway::test::try_hostile_call({data, size}).faults;
  if (faults.empty()) return 0;
  std::cerr << faults;
  std::abort();
}

// libFuzzer's target: saved bytes are either refused with nothing changed, or give a cache that
// works.
#include <cstdlib>
#include <iostream>

#include "support/hostile_bytes.h"

// NOLINTNEXTLINE(readability-identifier-naming): libFuzzer's name.
extern "C" int LLVMFuzzerTestOneInput(const std::uint8_t* data, std::size_t size) {
  const std::string faults = flashway::test::try_hostile_bytes({data, size}).faults;
  if (faults.empty()) return 0;
  std::cerr << faults;
  std::abort();
}

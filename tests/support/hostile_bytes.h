// Loads a saved cache that may be wrong in any way.
#pragma once

#include "support/hostile_call.h"

namespace flashway::test {

/// Makes the edits that a fuzzer's bytes describe to a saved cache, mends its checksums or not, and
/// loads it. It has to be refused with nothing changed, or else give sequences that work.
Verdict try_hostile_bytes(std::span<const std::uint8_t> edits);

}  // namespace flashway::test

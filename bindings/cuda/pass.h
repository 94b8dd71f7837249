// One forward or backward call on a device.
#pragma once

#include "arguments.h"

namespace flashway::detail::cudnn {

/// `d` is null for forward. It checks the call, and allocates all that it needs, before it writes.
void run_pass(Device& device, const HostArguments& arguments, const GradientCall* d, Values values);

}  // namespace flashway::detail::cudnn

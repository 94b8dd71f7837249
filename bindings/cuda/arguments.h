// Brings a call's lists to the host, and refuses what the GPU back end cannot do.
#pragma once

#include <list>
#include <vector>

#include "device.h"
#include "flashway/detail/call.h"

namespace flashway::detail::cudnn {

/// A call that owns its lengths, positions, page table and segment ids, in host memory. The graph
/// and the checks depend on them, wherever the caller has them.
class HostArguments {
 public:
  HostArguments(Device& device, const Call& given, AnyMask given_mask);
  HostArguments(const HostArguments&) = delete;
  HostArguments& operator=(const HostArguments&) = delete;

  Call call;
  MaskParts parts;
  AnyMask mask;

 private:
  const void* keep(Device& device, const void* data, Index bytes);
  void keep(Device& device, Ints& list);

  std::list<std::vector<std::byte>> copies_;
};

/// These throw Error. The first reads no memory, and so may come before all other checks.
void refuse_unsupported(const Call& call);
void check_memory(const Device& device, const Call& call, const GradientCall& d);

Array array_of(const Tensor& tensor);
Array array_of(const PairTensor& tensor);

}  // namespace flashway::detail::cudnn

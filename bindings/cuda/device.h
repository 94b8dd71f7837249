// All that a call does to a GPU. The tests put the host in its place.
#pragma once

#include <cstddef>
#include <memory>

#include "flashway/cuda/entry.h"
#include "graph_cache.h"
#include "helpers.h"

namespace flashway::detail::cudnn {

enum class Place { host, this_device, another_device };

using DeviceMemory = std::shared_ptr<std::byte>;

/// Its work happens in the order of these calls. All but `place_of` and `graphs` may return first.
class Device {
 public:
  virtual ~Device() = default;

  virtual Place place_of(const void* address) const = 0;
  /// The memory lasts for the work that was asked for while it was held.
  virtual DeviceMemory allocate(Index bytes) = 0;
  /// Each side may be pageable host memory, which it has finished with when it returns.
  virtual void copy(const void* from, void* to, Index bytes) = 0;
  virtual void run(const Helper& helper) = 0;
  virtual GraphCache& graphs() = 0;
  virtual void execute(const Graph& graph, const Buffers& buffers, void* workspace) = 0;
};

/// A stream of the current GPU, or else `stand_in` if that is set.
std::shared_ptr<Device> open_device(Stream stream);
extern std::shared_ptr<Device> stand_in;

}  // namespace flashway::detail::cudnn

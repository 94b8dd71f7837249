// The host in the place of a GPU that is not there. cuDNN checks each graph for that GPU, and the
// interpreter runs it.
#pragma once

#include <cstring>
#include <map>
#include <new>

#include "device.h"
#include "interpreter.h"

namespace flashway::test {

/// An A100, an H100 or a B200. cuDNN does not document these keys, which change between versions.
inline detail::cudnn::DescribedGpu described_gpu(int sm) {
  const nlohmann::json properties{{"deviceName", "absent"},
                                  {"deviceVer", sm * 10},
                                  {"driverVer", 13000},
                                  {"multiProcessorCount", sm == 80   ? 108
                                                          : sm == 90 ? 132
                                                                     : 148},
                                  {"maxSharedMemoryPerBlockOptin", sm == 80 ? 166912 : 232448},
                                  {"maxSharedMemoryPerBlock", 49152},
                                  {"reservedSharedMemoryPerBlock", 1024},
                                  {"oversizedSharedMemoryPerBlock", 0},
                                  {"warpSize", 32},
                                  {"maxRegistersPerSM", 65536},
                                  {"regsPerBlock", 65536},
                                  {"maxCtasPerSM", 32},
                                  {"maxThreadsPerBlock", 1024},
                                  {"maxThreadsPerSM", 2048},
                                  {"maxBlockSize", {1024, 1024, 64}},
                                  {"maxGridSize", {2147483647, 65535, 65535}},
                                  {"totalGlobalMem", Index{80} << 30},
                                  {"l2CacheSize", 40 << 20},
                                  {"smClockRateKHz", 1410000},
                                  {"memClockRateKHz", 1593000},
                                  {"memoryBusWidth", 5120},
                                  {"supportCoopLaunch", 1},
                                  {"pciDeviceId", 0},
                                  {"cudaDeviceId", 0},
                                  {"isTccDriver", 0}};
  return {sm, properties.dump()};
}

class HostDevice final : public detail::cudnn::Device {
 public:
  explicit HostDevice(int sm) : graphs_(described_gpu(sm)) {}

  detail::cudnn::Place place_of(const void* address) const override {
    return bytes_left(address) > 0 ? detail::cudnn::Place::this_device : detail::cudnn::Place::host;
  }

  /// New memory holds NaN in every type.
  detail::cudnn::DeviceMemory allocate(Index bytes) override {
    if (bytes == 0) return nullptr;
    if (allocations_until_failure-- == 0) throw std::runtime_error("out of memory");
    constexpr std::align_val_t alignment{256};
    auto* const memory = static_cast<std::byte*>(operator new(detail::to_size(bytes), alignment));
    std::memset(memory, 0xff, detail::to_size(bytes));
    sizes_[memory] = bytes;
    allocated_bytes += bytes;
    return {memory, [this](std::byte* held) {
              sizes_.erase(held);
              operator delete(held, alignment);
            }};
  }

  void copy(const void* from, void* to, Index bytes) override {
    if (bytes > 0) std::memcpy(to, from, detail::to_size(bytes));
  }

  /// Backwards, since a helper must not rely on an order.
  void run(const detail::cudnn::Helper& helper) override {
    ++helpers_run;
    std::visit(
        [](const auto& body) {
          for (Index number = body.count(); number-- > 0;) body(number);
        },
        helper);
  }

  detail::cudnn::GraphCache& graphs() override { return graphs_; }

  void execute(const detail::cudnn::Graph& graph, const detail::cudnn::Buffers& buffers,
               void* /*workspace*/) override {
    last_graph = nlohmann::json::parse(graph.json());
    last_buffers = buffers;
    if (tamper) tamper(last_graph);
    interpret(last_graph, buffers, [this](const void* address) { return bytes_left(address); });
  }

  std::function<void(nlohmann::json& graph)> tamper;
  Index allocations_until_failure = -1;

  nlohmann::json last_graph;
  detail::cudnn::Buffers last_buffers{};
  Index helpers_run = 0, allocated_bytes = 0;

 private:
  Index bytes_left(const void* address) const {
    const auto* const byte = static_cast<const std::byte*>(address);
    auto found = sizes_.upper_bound(byte);
    if (found == sizes_.begin()) return 0;
    --found;
    return std::max<Index>(0, found->second - (byte - found->first));
  }

  detail::cudnn::GraphCache graphs_;
  std::map<const std::byte*, Index> sizes_;
};

}  // namespace flashway::test

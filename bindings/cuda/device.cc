#include "device.h"

#include <cudnn.h>

#include <map>
#include <stdexcept>
#include <string>

#include "launch.h"

namespace flashway::detail::cudnn {
namespace {

void check(cudaError_t status, const std::string& what) {
  if (status != cudaSuccess)
    throw std::runtime_error("flashway: " + what + ": " + cudaGetErrorString(status));
}

void check(cudnnStatus_t status, const std::string& what) {
  if (status != CUDNN_STATUS_SUCCESS)
    throw std::runtime_error("flashway: " + what + ": " + cudnnGetErrorString(status));
}

/// What a thread keeps for one GPU, since a cuDNN handle is for one thread at a time.
struct Session {
  static cudnnHandle_t new_handle() {
    cudnnHandle_t handle = nullptr;
    check(cudnnCreate(&handle), "cuDNN cannot start");
    return handle;
  }

  std::unique_ptr<cudnnContext, decltype(&cudnnDestroy)> handle{new_handle(), &cudnnDestroy};
  GraphCache graphs{handle.get()};
};

class Gpu final : public Device {
 public:
  explicit Gpu(cudaStream_t stream) : stream_(stream) {
    check(cudaGetDevice(&number_), "there is no usable NVIDIA GPU or driver");
  }

  Place place_of(const void* address) const override {
    cudaPointerAttributes found{};
    check(cudaPointerGetAttributes(&found, address), "CUDA cannot place a pointer");
    if (found.type == cudaMemoryTypeManaged) return Place::this_device;
    if (found.type != cudaMemoryTypeDevice) return Place::host;
    return found.device == number_ ? Place::this_device : Place::another_device;
  }

  DeviceMemory allocate(Index bytes) override {
    if (bytes == 0) return nullptr;
    void* memory = nullptr;
    if (const cudaError_t status = cudaMallocAsync(&memory, to_size(bytes), stream_);
        status != cudaSuccess)
      check(status, "the GPU cannot give " + std::to_string(bytes) + " bytes");
    return {static_cast<std::byte*>(memory),
            [stream = stream_](std::byte* held) { cudaFreeAsync(held, stream); }};
  }

  void copy(const void* from, void* to, Index bytes) override {
    if (bytes == 0) return;
    // A CUDA graph would keep the address of a list that is gone when it is replayed.
    cudaStreamCaptureStatus capture = cudaStreamCaptureStatusNone;
    check(cudaStreamIsCapturing(stream_, &capture), "the stream cannot be used");
    require(
        capture == cudaStreamCaptureStatusNone,
        "this call copies lists between the host and the GPU, so a CUDA graph cannot capture it");
    check(cudaMemcpyAsync(to, from, to_size(bytes), cudaMemcpyDefault, stream_), "a copy failed");
  }

  void run(const Helper& helper) override { check(launch(helper, stream_), "a kernel failed"); }

  GraphCache& graphs() override { return session().graphs; }

  void execute(const Graph& graph, const Buffers& buffers, void* workspace) override {
    check(cudnnSetStream(session().handle.get(), stream_), "cuDNN cannot use the stream");
    graph.execute(session().handle.get(), buffers, workspace);
  }

 private:
  Session& session() const {
    thread_local std::map<int, Session> sessions;
    return sessions[number_];
  }

  cudaStream_t stream_;
  int number_ = 0;
};

}  // namespace

std::shared_ptr<Device> stand_in;

std::shared_ptr<Device> open_device(Stream stream) {
  return stand_in ? stand_in : std::make_shared<Gpu>(stream);
}

}  // namespace flashway::detail::cudnn

// The handler that XLA calls, on XLA's threads.
#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "errors.h"
#include "steps.h"
#include "xla/ffi/api/ffi.h"

namespace flashway::python {
namespace {

namespace ffi = xla::ffi;

class XlaThreads final : public Executor {
 public:
  explicit XlaThreads(ffi::ThreadPool& pool) : pool_(pool) {}

  int threads() const override {
    return static_cast<int>(std::clamp<Index>(pool_.num_threads(), 1, detail::max_threads));
  }

  /// The caller is itself one of the pool's threads, and the others may all be busy. So it takes
  /// any job that nobody has started, and a helper that comes late finds nothing to do.
  void run(int count, const std::function<void(int)>& job) override {
    const auto jobs = std::make_shared<Jobs>();
    const auto work = [jobs, count, job = &job] {
      for (int index = jobs->started++; index < count; index = jobs->started++) {
        (*job)(index);
        if (++jobs->finished == count) jobs->finished.notify_one();
      }
    };
    for (int helper = 1; helper < count; ++helper) pool_.Schedule([work] { work(); });
    work();
    for (int seen = jobs->finished; seen < count; seen = jobs->finished) jobs->finished.wait(seen);
  }

 private:
  struct Jobs {
    std::atomic<int> started = 0;
    std::atomic<int> finished = 0;
  };

  ffi::ThreadPool& pool_;
};

Type type_of(ffi::DataType type) {
  const auto is = [&](auto... types) { return ((type == types) || ...); };
  const int code = is(ffi::F16, ffi::F32, ffi::F64)            ? kDLFloat
                   : is(ffi::S8, ffi::S16, ffi::S32, ffi::S64) ? kDLInt
                   : is(ffi::U8, ffi::U16, ffi::U32, ffi::U64) ? kDLUInt
                   : is(ffi::BF16)                             ? kDLBfloat
                   : is(ffi::PRED)                             ? kDLBool
                                                               : kDLOpaqueHandle;
  return Type{type_code(code, 8 * static_cast<int>(ffi::ByteWidth(type)))};
}

/// Each vmap has given every buffer a leading axis, which has size 1 where it is not mapped.
Array slice_of(const ffi::AnyBuffer& buffer, const std::vector<Index>& mapped_sizes, Index slice) {
  const auto sizes = buffer.dimensions();
  require(mapped_sizes.size() <= sizes.size() && sizes.size() <= mapped_sizes.size() + 4,
          "an array has ", sizes.size() - mapped_sizes.size(), " axes; expected at most 4");
  Array array{static_cast<std::byte*>(buffer.untyped_data()), type_of(buffer.element_type())};
  Index stride = 1;
  for (std::size_t axis = sizes.size(); axis-- > 0; stride *= sizes[axis]) {
    if (axis >= mapped_sizes.size()) {
      array.shape[axis + 4 - sizes.size()] = sizes[axis];
      array.strides[axis + 4 - sizes.size()] = stride;
    } else {
      if (sizes[axis] > 1) array.data += slice % mapped_sizes[axis] * stride * size_of(array.type);
      slice /= mapped_sizes[axis];
    }
  }
  return array;
}

ffi::Error handle(ffi::ThreadPool pool, ffi::RemainingArgs operands, ffi::RemainingRets results,
                  Index step, Index wanted, Index mapped, ffi::Span<const Index> code,
                  ffi::Span<const double> reals) {
  const flashway_status status = guarded([&] {
    std::vector<ffi::AnyBuffer> buffers;
    buffers.reserve(operands.size() + results.size());
    for (std::size_t i = 0; i < operands.size(); ++i)
      buffers.push_back(*operands.get<ffi::AnyBuffer>(i));
    for (std::size_t i = 0; i < results.size(); ++i)
      buffers.push_back(**results.get<ffi::AnyBuffer>(i));
    const auto* const first_size = buffers.back().dimensions().begin();
    const std::vector<Index> mapped_sizes(first_size, first_size + mapped);
    Index slices = 1;
    for (const Index size : mapped_sizes) slices *= size;

    XlaThreads threads(pool);
    std::vector<Array> arrays(buffers.size());
    for (Index slice = 0; slice < slices; ++slice) {
      std::ranges::transform(buffers, arrays.begin(), [&](const ffi::AnyBuffer& buffer) {
        return slice_of(buffer, mapped_sizes, slice);
      });
      CallReader reader({code.begin(), code.size()}, {reals[0], reals[1], reals[2]}, arrays);
      run_step(static_cast<Step>(step), {wanted}, reader, &threads);
    }
  });
  if (status == FLASHWAY_OK) return ffi::Error::Success();
  const bool is_refusal = status == FLASHWAY_INVALID_ARGUMENT;
  return {is_refusal ? ffi::ErrorCode::kInvalidArgument : ffi::ErrorCode::kInternal,
          c::last_error.data()};
}

}  // namespace

void* xla_handler(void* frame) {
  static const auto* const handler = ffi::Ffi::Bind()
                                         .Ctx<ffi::ThreadPool>()
                                         .RemainingArgs()
                                         .RemainingRets()
                                         .Attr<Index>("step")
                                         .Attr<Index>("wanted")
                                         .Attr<Index>("mapped")
                                         .Attr<ffi::Span<const Index>>("code")
                                         .Attr<ffi::Span<const double>>("reals")
                                         .To(handle)
                                         .release();
  return handler->Call(static_cast<XLA_FFI_CallFrame*>(frame));
}

}  // namespace flashway::python

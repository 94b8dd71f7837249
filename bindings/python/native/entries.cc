// What _native.py calls.
#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "../../c/status.h"
#include "cache.h"
#include "flashway/tune.h"
#include "steps.h"
#include "torch_threads.h"

namespace flashway::python {
namespace {

TorchThreads torch_threads;

/// The start of what `_packed` in _native.py makes. The code follows, and then for each array its
/// address, type, rank, sizes and strides.
struct Header {
  Reals reals;
  Index on_torch_threads;
  Index code_size;
  Index array_count;
};

/// Calls work(Program&, Executor*).
template <class Work>
flashway_status unpack(const Header* header, const Work& work) {
  return c::guarded([&] {
    const auto* word = reinterpret_cast<const Index*>(header + 1);
    const std::span code(word, detail::to_size(header->code_size));
    word += header->code_size;
    std::vector<Array> arrays(detail::to_size(header->array_count));
    for (Array& array : arrays) {
      const Index rank = word[2];
      require(rank <= 4, "an array has ", rank, " axes; expected at most 4");
      array.data = std::bit_cast<std::byte*>(word[0]);
      array.type = static_cast<Type>(word[1]);
      std::copy_n(word + 3, rank, array.shape.end() - rank);
      std::copy_n(word + 3 + rank, rank, array.strides.end() - rank);
      word += 3 + 2 * rank;
    }
    Program program(code, header->reals, arrays);
    work(program, header->on_torch_threads != 0 ? &torch_threads : nullptr);
  });
}

}  // namespace

extern "C" {

const char* flashway_python_error() { return c::last_error.data(); }
const char* flashway_python_target() { return active_target(); }
Index flashway_python_calls() { return kernel_calls(); }

void flashway_python_set_torch_threads(TorchThreads::ParallelFor parallel_for,
                                       TorchThreads::Count count) {
  torch_threads.parallel_for = parallel_for;
  torch_threads.count_threads = count;
}

int flashway_python_run(const Header* header, int step, int wanted) {
  return unpack(header, [&](Program& program, Executor* threads) {
    run_step(static_cast<Step>(step), {wanted}, program, threads);
  });
}

/// `report` gets each measurement, and returns whether to go on.
int flashway_python_tune(const Header* header, double seconds,
                         bool (*report)(double spent, Index q, Index kv, double forward,
                                        double backward)) {
  return unpack(header, [&](Program& program, Executor* threads) {
    Request request(program);
    request.call.options.executor = threads;
    const TuneOptions tuning{
        seconds, program.flag(), program.array().copied<Index>(), program.array().copied<Index>(),
        [&](double spent, const BlockTiming& timing) {
          if (report(spent, timing.blocks.q, timing.blocks.kv, timing.forward, timing.backward))
            return;
          throw std::runtime_error("flashway: tune was stopped");
        }};
    detail::tune_call(request.call, request.mask, tuning);
  });
}

/// `report` gets the share that is skipped and the tiles, as TileMap prints them.
int flashway_python_tile_map(const Header* header,
                             void (*report)(double skipped, const char* picture)) {
  return unpack(header, [&](Program& program, Executor* /*threads*/) {
    const AnyMask mask = read_mask(program);
    const auto next = [&] { return program.number(); };
    const TileMap map{
        mask, next(), next(), {{next(), next()}, next(), next(), next(), next(), next()}};
    std::ostringstream picture;
    picture << map;
    report(map.skipped(), picture.str().c_str());
  });
}

/// `report` gets the two arrays of StoredArrays.
int flashway_python_store(const Header* header,
                          void (*report)(const void* tiles, const void* squares,
                                         Index square_count)) {
  return unpack(header, [&](Program& program, Executor* /*threads*/) {
    const Request request(program);
    const StoredArrays arrays(detail::stored_for(request.call, request.mask),
                              detail::pairs_of(detail::extent_of(request.call)));
    report(arrays.tiles.data(), arrays.squares.data(), std::ssize(arrays.squares));
  });
}

int flashway_python_cache_create(const Header* header, detail::HeldSequences** cache) {
  return unpack(header, [&](Program& program, Executor* /*threads*/) {
    *cache = new detail::HeldSequences(read_cache_config(program));
  });
}

void flashway_python_cache_free(detail::HeldSequences* cache) { delete cache; }

int flashway_python_cache_act(const Header* header, detail::HeldSequences* cache, int action,
                              Index* result) {
  return unpack(header, [&](Program& program, Executor* threads) {
    *result = act_on_cache(*cache, static_cast<CacheAction>(action), program, threads);
  });
}

}  // extern "C"
}  // namespace flashway::python

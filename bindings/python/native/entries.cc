// What _core/native.py calls.
#include <algorithm>
#include <sstream>
#include <stdexcept>
#include <vector>

#include "cache.h"
#include "delta_rule.h"
#include "errors.h"
#include "flashway/tune.h"
#include "steps.h"
#include "torch_threads.h"

namespace flashway::python {
namespace {

TorchThreads torch_threads;

/// The start of what `packed` in _core/native.py makes. The code follows, and then for each array
/// its address, type, rank, sizes and strides.
struct Header {
  Reals reals;
  Index on_torch_threads;
  Index code_size;
  Index array_count;
};

/// Calls work(CallReader&, Executor*).
template <class Work>
flashway_status unpack(const Header* header, const Work& work) {
  return guarded([&] {
    const auto* word = reinterpret_cast<const Index*>(header + 1);
    const std::span code(word, detail::to_size(header->code_size));
    word += header->code_size;
    std::vector<Array> arrays(detail::to_size(header->array_count));
    for (Array& array : arrays) {
      const Index rank = array.rank = word[2];
      require(rank <= 4, "an array has ", rank, " axes; expected at most 4");
      array.data = std::bit_cast<std::byte*>(word[0]);
      array.type = static_cast<Type>(word[1]);
      std::copy_n(word + 3, rank, array.shape.end() - rank);
      std::copy_n(word + 3 + rank, rank, array.strides.end() - rank);
      word += 3 + 2 * rank;
    }
    CallReader reader(code, header->reals, arrays);
    work(reader, header->on_torch_threads != 0 ? &torch_threads : nullptr);
  });
}

}  // namespace

extern "C" {

const char* flashway_python_error() { return c::last_error.data(); }
const char* flashway_python_target() { return active_target(); }
const char* flashway_python_version() { return FLASHWAY_PYTHON_VERSION; }
Index flashway_python_calls() { return KernelCall::count(); }
double flashway_python_kernel_seconds() { return KernelCall::seconds(); }

void flashway_python_set_torch_threads(TorchThreads::ParallelFor parallel_for,
                                       TorchThreads::Count count) {
  torch_threads.parallel_for = parallel_for;
  torch_threads.count_threads = count;
}

int flashway_python_run(const Header* header, int step, int wanted) {
  return unpack(header, [&](CallReader& reader, Executor* threads) {
    run_step(static_cast<Step>(step), {wanted}, reader, threads);
  });
}

int flashway_python_delta_rule(const Header* header) {
  return unpack(header, [&](CallReader& reader, Executor* threads) {
    const KernelCall counted;
    run_delta_rule(reader, threads);
  });
}

/// `report` gets each measurement, and returns whether to go on.
int flashway_python_tune(const Header* header, double seconds,
                         bool (*report)(double spent, Index q, Index kv, double forward,
                                        double backward)) {
  return unpack(header, [&](CallReader& reader, Executor* threads) {
    Request request(reader);
    request.call.options.executor = threads;
    const TuneOptions tuning{
        seconds, reader.flag(), reader.array().copied<Index>(), reader.array().copied<Index>(),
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
  return unpack(header, [&](CallReader& reader, Executor* /*threads*/) {
    const AnyMask mask = read_mask(reader.choice<MaskCode>(), reader);
    const auto next = [&] { return reader.number(); };
    const TileMap map{
        mask, next(), next(), {{next(), next()}, next(), next(), next(), next(), next()}};
    std::ostringstream picture;
    picture << map;
    report(map.skipped(), picture.str().c_str());
  });
}

/// `report` gets the two arrays of square_masks.h, in runs.
int flashway_python_store(const Header* header,
                          void (*report)(const void* runs, Index width, const void* squares,
                                         Index square_count)) {
  return unpack(header, [&](CallReader& reader, Executor* /*threads*/) {
    const Request request(reader);
    const detail::BlockBits bits = detail::stored_bits(request.call, request.mask);
    const SquareRuns found(bits);
    report(found.runs.data(), found.width, bits.squares().data(), std::ssize(bits.squares()));
  });
}

int flashway_python_cache_create(const Header* header, flashway_cache** cache) {
  return unpack(header, [&](CallReader& reader, Executor* /*threads*/) {
    *cache = new flashway_cache{detail::HeldSequences(read_cache_config(reader))};
  });
}

/// These two are flashway_cache_save() and flashway_cache_load() for all sequences, with their ids.
int flashway_python_cache_save_all(const flashway_cache* cache, void* bytes, Index capacity,
                                   Index* size) {
  return guarded([&] { c::save(detail::CacheWriter(cache->held), bytes, capacity, size); });
}

int flashway_python_cache_restore(flashway_cache* cache, const std::byte* bytes, Index size) {
  return guarded([&] { detail::CacheReader(cache->held, {bytes, size}).restore(); });
}

/// The types to which it may round: those that it was made with, or has loaded.
int flashway_python_cache_stated_types(const flashway_cache* cache, Index* keys, Index* values) {
  *keys = static_cast<Index>(cache->held.stated().keys);
  *values = static_cast<Index>(cache->held.stated().values);
  return 0;
}

int flashway_python_cache_append(flashway_cache* cache, const Header* header) {
  return unpack(
      header, [&](CallReader& reader, Executor* threads) { append(cache->held, reader, threads); });
}

int flashway_python_cache_attend(const flashway_cache* cache, const Header* header, int step) {
  return unpack(header, [&](CallReader& reader, Executor* threads) {
    attend(cache->held, reader, threads, static_cast<Step>(step) == Step::weights);
  });
}

int flashway_python_cache_keep(flashway_cache* cache, const Header* header) {
  return unpack(header, [&](CallReader& reader, Executor* /*threads*/) {
    const Index sequence = reader.number();
    const Index from = reader.number();
    cache->held.keep(sequence, from, reader.ints());
  });
}

int flashway_python_cache_read(const flashway_cache* cache, const Header* header) {
  return unpack(header, [&](CallReader& reader, Executor* /*threads*/) {
    const Index sequence = reader.number();
    const Index from = reader.number();
    const detail::Tensor k = reader.array().tensor(false);
    detail::read_tokens(cache->held, sequence, from, k, reader.array().tensor(false));
  });
}

}  // extern "C"
}  // namespace flashway::python

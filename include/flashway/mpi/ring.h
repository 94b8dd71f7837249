// What the ring's forward and backward share: K and V on their way round, and each meeting of a
// chunk of queries with a chunk of keys as an ordinary call.
#pragma once

#include <bit>
#include <functional>
#include <memory>
#include <thread>
#include <utility>
#include <vector>

#include "flashway/detail/entry.h"
#include "flashway/mpi/link.h"
#include "flashway/mpi/sharding.h"
#include "flashway/workspace.h"

namespace flashway::detail {

inline Tensor slice(Tensor tensor, const mpi::Chunk& chunk) {
  if (!is_empty(tensor.shape)) tensor.data = tensor.address(0, chunk.local, 0);
  tensor.shape.seq = chunk.count;
  return tensor;
}

/// Contiguous memory for one or two tensors that are shaped like given ones, but for their length.
class Parcel {
 public:
  Parcel() = default;
  Parcel(ElementType type, Index most_tokens, const Axes& first, const Axes& second = {})
      : type_(type),
        shapes_{first, second},
        memory_(std::make_shared<std::vector<std::byte>>(to_size(bytes_before(2, most_tokens)))) {}

  Tensor tensor(std::size_t number, Index tokens) {
    const Axes& s = shapes_[number];
    return erase(memory_->data() + bytes_before(number, tokens), type_,
                 Axes{s.batch, tokens, s.heads, s.dim},
                 Axes{tokens * s.heads * s.dim, s.heads * s.dim, s.dim, 1});
  }

  Payload bytes(Index tokens) { return {memory_, to_size(bytes_before(2, tokens))}; }

 private:
  Index bytes_before(std::size_t number, Index tokens) const {
    Index bytes = 0;
    for (const Axes& s : std::span(shapes_).first(number)) {
      bytes +=
          checked_product({s.batch, tokens, s.heads, s.dim, size_of(type_), 2}, "a shard's size") /
          2;
    }
    return bytes;
  }

  ElementType type_ = ElementType::f32;
  std::array<Axes, 2> shapes_{};
  std::shared_ptr<std::vector<std::byte>> memory_;
};

/// Checks the user's mask against the whole sequence.
using MaskFactory = std::function<std::unique_ptr<ErasedMask>(const MaskExtent&)>;

/// The user's mask, asked with the indices that a chunk's tokens have in the whole sequence.
struct ShiftedMask final : ErasedMask {
  std::unique_ptr<ErasedMask> whole;
  Index first_query = 0;
  Index first_key = 0;

  Visibility classify(const MaskTile& tile) const override {
    return whole->classify(shifted(tile));
  }
  void fill(const MaskTile& tile, KeyBits bits) const override { whole->fill(shifted(tile), bits); }

  MaskTile shifted(MaskTile tile) const {
    tile.queries.index += first_query;
    tile.keys.index += first_key;
    return tile;
  }
};

class Ring {
 public:
  Ring(MPI_Comm communicator, const mpi::Sharding& sharding, const Call& local)
      : link(communicator), sharding_(sharding), local_(local) {}

  /// Runs the checks and allocations of all ranks, and throws on each if any fails. `prepare` has
  /// those of the pass, and `pass` is a number that tells which, with its gradients.
  void begin(const MaskFactory& make_mask, const std::function<void()>& prepare, Index pass) {
    link.attempt([&] {
      require(
          (!local_.bias.given() || local_.bias_before) && !local_.paged() &&
              !local_.lengths.given(),
          "a bias, Lengths and Pages cannot be sharded; expected none (a relative bias can, and "
          "Segments can mask padding)");
      MaskExtent whole = validate_inputs(local_);
      require(sharding_.ranks() == link.ranks(), "the Sharding has ", sharding_.ranks(),
              " ranks; expected the communicator's ", link.ranks());
      for (int rank = 0; rank < link.ranks(); ++rank) {
        chunks_.push_back(sharding_.chunks(rank));
        tokens_.push_back(sharding_.tokens(rank));
      }
      require(whole.queries == tokens(0) && whole.keys == tokens(0), "rank ", link.rank(), " has ",
              whole.queries, " queries and ", whole.keys, " keys; expected the Sharding's ",
              tokens(0), " of each");
      whole.queries = whole.keys = sharding_.length();
      mask_.whole = make_mask(whole);
      prepare();
      for (Parcel& parcel : keys_)
        parcel = {local_.k.type, most_tokens(), local_.k.shape, local_.v.shape};
    });
    link.share_failure();
    require_same_call(pass);
  }

  /// The chunks and the length of the shard that is here after `step` steps: at 0, this rank's own.
  const std::vector<mpi::Chunk>& chunks(int step) const {
    return chunks_[to_size(link.origin(step))];
  }
  Index tokens(int step) const { return tokens_[to_size(link.origin(step))]; }
  Index most_tokens() const { return *std::max_element(tokens_.begin(), tokens_.end()); }
  Index longest_chunk() const { return chunks_[0].empty() ? 0 : chunks_[0][0].count; }

  /// That of the current meeting.
  const ErasedMask& mask() const { return mask_; }

  /// Sends this step's keys on while it calls meet(call, queries' number, keys, first) for each
  /// pair of chunks that is not hidden. `first` marks one call for each chunk of queries, which
  /// comes before its others, is never skipped, and alone has the sinks.
  template <class Meet>
  void step(int number, const Meet& meet) {
    if (number == 0) {
      run_copy(local_.k, keys_[0].tensor(0, tokens(0)));
      run_copy(local_.v, keys_[0].tensor(1, tokens(0)));
    }
    if (number + 1 < link.ranks()) {
      link.start(Link::keys, keys_[0].bytes(tokens(number)), keys_[1].bytes(tokens(number + 1)));
    }
    link.attempt([&] {
      for (std::size_t own = 0; own < chunks(0).size(); ++own) {
        for (const mpi::Chunk& keys : chunks(number)) {
          const bool first = number == 0 && keys.local == 0;
          const Call call = meeting(chunks(0)[own], keys, tokens(number), first);
          if (first || any_visible(call)) meet(call, own, keys, first);
        }
      }
    });
    link.finish(Link::keys);
    std::swap(keys_[0], keys_[1]);
  }

  Link link;
  /// That of every meeting. A pass sets its remainders.
  KeyShard key_shard{[this, caller = std::this_thread::get_id()] {
    if (std::this_thread::get_id() == caller) link.poll();
  }};

 private:
  void require_same_call(Index pass) {
    const auto digest = [](const auto&... values) {
      std::uint64_t all = 0;
      ((all = scramble(all ^ static_cast<std::uint64_t>(values))), ...);
      return all;
    };
    const auto bits = [](float value) { return std::bit_cast<std::uint32_t>(value); };
    const auto list = [&](Span<const float> values) {
      std::uint64_t all = digest(values.size());
      for (const float value : values) all = digest(all, bits(value));
      return all;
    };
    // All of them by name, so that a new option does not compile until it is compared or left out.
    [[maybe_unused]] const auto& [scale, soft_cap, bias_order, alibi_slopes, dropout,
                                  given_positions, precision, executor, workspace, score] =
        local_.options;
    const PairTensor& table = local_.bias;
    std::uint64_t bias = table.given()
                             ? digest(bias_order, local_.bias_before.value_or(0), table.shape.batch,
                                      table.shape.heads, table.shape.keys)
                             : 0;
    for (Index row = 0; row < table.shape.batch * table.shape.heads; ++row) {
      for (Index entry = 0; entry < table.shape.keys; ++entry) {
        const std::byte* const value =
            table.address(row / table.shape.heads, row % table.shape.heads, 0, entry);
        bias = digest(bias, bits(load_float(value, table.type)));
      }
    }
    std::uint64_t positions = 0;
    for (Index row = 0; row < local_.q.shape.batch; ++row) {
      positions = digest(positions, first_positions(row).first, first_positions(row).second);
    }
    link.require_alike(std::array{
        Setting{"the call or the gradients asked for", digest(pass)},
        Setting{"the Sharding", digest(sharding_.length(), sharding_.layout())},
        Setting{"the element type or precision", digest(local_.q.type, local_.out.type, precision)},
        Setting{"the batch, heads or head sizes",
                digest(local_.q.shape.batch, local_.heads(), local_.k.shape.heads, local_.dim(),
                       local_.v_dim())},
        Setting{"the scale or soft cap",
                digest(scale.has_value(), bits(scale.value_or(0)), bits(soft_cap))},
        Setting{"the dropout",
                dropout.rate > 0 ? digest(bits(dropout.rate), dropout.seed.value_or(0)) : 0},
        Setting{"the ALiBi slopes or sinks",
                digest(list(alibi_slopes), list(local_.sinks.logits), local_.sinks.per_head)},
        Setting{"the relative bias, or having a score function", digest(bias, score != nullptr)},
        Setting{"the positions", positions}});
  }

  /// Of the whole sequence's first query and first key. The two lengths are equal.
  std::pair<Index, Index> first_positions(Index row) const {
    const PositionsState& given = Access::state(local_.options.positions);
    return {given.kind == PositionsState::Kind::bottom_right ? given.kv[row] : given.q[row],
            given.kv[row]};
  }

  Call meeting(const mpi::Chunk& queries, const mpi::Chunk& keys, Index shard_tokens, bool first) {
    mask_.first_query = queries.global;
    mask_.first_key = keys.global;
    query_offsets_.clear();
    key_offsets_.clear();
    for (Index row = 0; row < local_.q.shape.batch; ++row) {
      query_offsets_.push_back(first_positions(row).first + queries.global);
      key_offsets_.push_back(first_positions(row).second + keys.global);
    }
    Call call = local_;
    call.q = slice(local_.q, queries);
    call.k = slice(keys_[0].tensor(0, shard_tokens), keys);
    call.v = slice(keys_[0].tensor(1, shard_tokens), keys);
    call.key_shard = &key_shard;
    if (!first) call.sinks = {};
    call.options.positions = Positions::offset(query_offsets_, key_offsets_);
    if (call.options.workspace == nullptr) call.options.workspace = &workspace_;
    return call;
  }

  bool any_visible(const Call& call) const {
    for (Index row = 0; row < call.q.shape.batch; ++row) {
      for (Index head = 0; head < call.heads(); ++head) {
        const MaskTile all{row,
                           row,
                           head,
                           {0, query_offsets_[to_size(row)], call.q.shape.seq},
                           {0, key_offsets_[to_size(row)], call.k.shape.seq}};
        if (mask_.classify(all) != Visibility::hidden) return true;
      }
    }
    return false;
  }

  const mpi::Sharding& sharding_;
  const Call& local_;
  std::vector<std::vector<mpi::Chunk>> chunks_;  ///< For each rank.
  std::vector<Index> tokens_;
  ShiftedMask mask_;
  std::array<Parcel, 2> keys_;  ///< The shard in use, and the one arriving.
  Workspace workspace_;

  std::vector<Index> query_offsets_;
  std::vector<Index> key_offsets_;
};

}  // namespace flashway::detail

// Finds the pairs of a key block that each panel sees, by the mask and by a bias that hides.
#pragma once

#include <algorithm>

#include "flashway/cpu/tile/bias_reader.h"
#include "flashway/cpu/tile/lookahead.h"
#include "flashway/cpu/tile/rows.h"

namespace flashway::detail {

/// A panel against the part of a key block that it sees.
struct VisibleTile {
  Index panel_number;
  Panel panel;
  Tokens keys;
  Index skip;  ///< The block's keys before these. A multiple of `cell_rows`.
  Tile tile;
  const float* bias = nullptr;             ///< A tile, if the call has a bias.
  const GatheredKeys* gathered = nullptr;  ///< If set, `keys` are numbers in here.

  /// For what depends on a key's place. Calls visit(VisibleTile, where its floats start in this
  /// tile) for each run of adjacent keys.
  template <class Visit>
  void for_each_run(const Visit& visit) const {
    for (Index first = 0; first < keys.count;) {
      const VisibleTile run = gathered != nullptr ? gathered_run(first) : *this;
      visit(run, first * panel_lanes);
      first += run.keys.count;
    }
  }

 private:
  VisibleTile gathered_run(Index first) const {
    const Index* const indices = gathered->indices + keys.index + first;
    Index count = 1;
    while (first + count < keys.count && indices[count] == indices[0] + count) ++count;
    VisibleTile run{panel_number, panel, gathered->tokens(keys.index + first, count), 0, tile};
    run.tile.keys = count;
    if (tile.visible != nullptr) run.tile.visible += first;
    if (bias != nullptr) run.bias = bias + first * panel_lanes;
    return run;
  }
};

class VisibleTiles {
 public:
  VisibleTiles(const Plan& plan, Arena& arena, Lookahead& lookahead)
      : plan_(plan),
        call_(plan.call),
        lookahead_(lookahead),
        bits_(arena.take<std::uint64_t>(plan.key_block)),
        bias_(plan, arena) {}

  /// Calls visit(VisibleTile) for each of the task's panels that sees something of the block.
  template <class Visit>
  void for_each(const Task& task, const KeyBlock& block, const Visit& visit) {
    task_ = &task;
    const Index panels = task.panels();
    for (Index number = 0; number < panels; ++number) {
      const Panel panel = task.panel(number);
      const Tile whole{block.keys.count, panel.lanes(), nullptr, lookahead_.queue()};
      VisibleTile at{number, panel, block.keys, 0, whole, nullptr, task.gathered};
      if (task.gathered != nullptr) {
        std::copy_n(task.gathered->viewers + at.keys.index, at.keys.count, bits_);
        take_bits(at);
      } else if (!block.all_visible && !apply_mask(at)) {
        continue;
      }
      if (!call_.bias.given() || load_bias(at)) visit(at);
    }
  }

 private:
  /// Narrows the tile to the keys that some lane sees. Returns false if there are none.
  bool apply_mask(VisibleTile& at) {
    const Viewers viewers{call_, plan_.mask, task_->sequence, at.panel.heads, at.panel.queries};
    const Visibility visibility = viewers.classify(at.keys);
    if (visibility != Visibility::partial) return visibility == Visibility::full;
    read_bits(viewers, at.keys);

    Index begin = 0;
    Index end = at.keys.count;
    while (begin < end && bits_[begin] == 0) ++begin;
    if (begin == end) return false;
    while (bits_[end - 1] == 0) --end;
    const Index together = task_->tiling.decode ? cell_rows : plan_.matmul.keys_kept_together;
    at.skip = begin / together * together;
    at.keys = at.keys.slice(at.skip, std::min(round_up(end, together), at.keys.count) - at.skip);
    at.tile.keys = at.keys.count;
    take_bits(at);
    return true;
  }

  void take_bits(VisibleTile& at) const {
    const std::uint64_t* const bits = bits_ + at.skip;
    const auto seen_by_all = [&](std::uint64_t word) { return word == low_bits(at.tile.lanes); };
    at.tile.visible = std::all_of(bits, bits + at.keys.count, seen_by_all) ? nullptr : bits;
  }

  /// Asks the mask 64 keys at a time, and lays its answers for the panel's heads side by side.
  void read_bits(const Viewers& panel, const Tokens& keys) {
    const std::uint64_t queries = low_bits(panel.queries.count);
    std::fill_n(bits_, keys.count, 0);
    std::uint64_t answer[word_bits];
    for (Index head = panel.heads.begin; head < panel.heads.end; head = panel.next_head(head)) {
      // Multiplying by this copies a word to each head that shares the answer.
      const std::uint64_t copies =
          low_bits((panel.next_head(head) - head) * panel.queries.count) / queries
          << (head - panel.heads.begin) * panel.queries.count;
      for (Index skip = 0; skip < keys.count; skip += word_bits) {
        const Tokens some = keys.slice(skip, std::min(word_bits, keys.count - skip));
        plan_.mask.fill(panel.tile(head, some), KeyBits(answer, to_size(some.count)));
        for (Index key = 0; key < some.count; ++key)
          bits_[skip + key] |= (answer[key] & queries) * copies;
      }
    }
  }

  /// Loads the tile's bias, and hides what that hides. Returns false if nothing is left.
  bool load_bias(VisibleTile& at) {
    const BiasTile bias = at.gathered != nullptr
                              ? bias_.gather(*task_, at.keys)
                              : bias_.read(task_->sequence.batch, at.panel, at.keys);
    at.bias = bias.values;
    if (!bias.may_hide) return bias.values != nullptr;
    std::uint64_t* const bits = bits_ + at.skip;
    plan_.simd.hide_by_bias(at.tile, at.bias, call_.hiding_bias(), bits);
    at.tile.visible = bits;
    return std::any_of(bits, bits + at.keys.count, [](std::uint64_t word) { return word != 0; });
  }

  const Plan& plan_;
  const Call& call_;
  Lookahead& lookahead_;
  const Task* task_ = nullptr;
  std::uint64_t* bits_;
  BiasReader bias_;
};

}  // namespace flashway::detail

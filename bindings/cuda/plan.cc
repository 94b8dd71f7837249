#include "plan.h"

#include <algorithm>
#include <bit>
#include <unordered_map>

#include "flashway/detail/sequences.h"
#include "flashway/mask/detail/by_index.h"

namespace flashway::detail::cudnn {
namespace {

Range range_of(const Tokens& tokens) { return {tokens.index, tokens.index + tokens.count}; }

/// The piece of a sequence that these of its tokens make. It ends where the band's pairs do.
void add_piece(const Call& call, const Window& band, const Sequence& sequence, Range queries,
               Range keys, std::vector<Piece>& pieces) {
  constexpr Index beyond_any_distance = 4 * max_position;
  const Index lead = sequence.queries.position + queries.begin - sequence.queries.index -
                     (sequence.keys.position + keys.begin - sequence.keys.index);
  const Index lowest = lead - std::min(band.left, beyond_any_distance);
  const Index highest = lead + std::min(band.right, beyond_any_distance);
  keys.end = std::min(keys.end, keys.begin + queries.size() + highest);
  if (keys.size() <= 0) return;
  queries.end = std::min(queries.end, queries.begin + keys.size() - lowest);
  if (queries.size() <= 0) return;
  const Index first_slot = call.paged() ? page_entry(call, sequence, 0) * call.k.shape.seq +
                                              page_slot(call, sequence, keys.begin)
                                        : 0;
  pieces.push_back({sequence.batch, queries, keys, lowest, highest, first_slot});
}

/// Calls visit(id, tokens) for each run of equal ids that are no padding.
template <class Visit>
void for_each_run(const IdList& ids, Index batch, Range tokens, const Visit& visit) {
  for (Range run{tokens.begin, tokens.begin}; run.end < tokens.end; run.begin = run.end) {
    const Index id = ids.id(batch, run.begin);
    while (run.end < tokens.end && ids.id(batch, run.end) == id) ++run.end;
    if (!ids.is_padding(id)) visit(id, run);
  }
}

/// A piece for each document, if each is one run of ids, in the same order on both sides.
std::optional<std::vector<Piece>> documents_of(const Call& call, const MaskParts& parts) {
  const SegmentIndex ids = parts.segments->prepare(extent_of(call));
  std::vector<Piece> pieces;
  bool are_runs = true;
  for (Index number = 0; are_runs && number < call.sequences(); ++number) {
    const Sequence sequence = sequence_at(call, number);
    std::unordered_map<Index, Range> keys_by_id;
    for_each_run(ids.kv, sequence.batch, range_of(sequence.keys),
                 [&](Index id, Range keys) { are_runs &= keys_by_id.emplace(id, keys).second; });
    Index next_key = 0;
    for_each_run(ids.q, sequence.batch, range_of(sequence.queries), [&](Index id, Range queries) {
      const auto found = keys_by_id.find(id);
      if (found == keys_by_id.end()) return;
      are_runs &= found->second.begin >= std::exchange(next_key, found->second.end);
      add_piece(call, parts.band, sequence, queries, found->second, pieces);
    });
  }
  return are_runs ? std::optional(std::move(pieces)) : std::nullopt;
}

std::vector<Piece> sequences_of(const Call& call, const Window& band) {
  std::vector<Piece> pieces;
  for (Index number = 0; number < call.sequences(); ++number) {
    const Sequence sequence = sequence_at(call, number);
    add_piece(call, band, sequence, range_of(sequence.queries), range_of(sequence.keys), pieces);
  }
  return pieces;
}

/// The one band that gives each piece its own, if there is one. `shift(piece)` is how far cuDNN's
/// diagonal lies to the right of the piece's.
template <class Shift>
std::optional<Band> common_band(const std::vector<Piece>& pieces, const Shift& shift) {
  const auto common = [&](Index Piece::* bound) -> std::optional<Index> {
    const Index first = pieces[0].*bound - shift(pieces[0]);
    const auto agrees = [&](const Piece& piece) { return piece.*bound - shift(piece) == first; };
    return std::ranges::all_of(pieces, agrees) ? std::optional(first) : std::nullopt;
  };
  const auto cuts_left = [](const Piece& piece) { return piece.lowest > 1 - piece.queries.size(); };
  const auto cuts_right = [](const Piece& piece) { return piece.highest < piece.keys.size() - 1; };
  Band band;
  if (std::ranges::any_of(pieces, cuts_left)) {
    band.left = 1 - common(&Piece::lowest).value_or(1);
    if (*band.left < 1 || *band.left > max_seq) return std::nullopt;
  }
  if (std::ranges::any_of(pieces, cuts_right)) {
    band.right = common(&Piece::highest).value_or(-1);
    if (*band.right < 0 || *band.right > max_seq) return std::nullopt;
  }
  return band;
}

/// For a graph whose sequences are the pieces. It prefers the alignment that the caller stated, as
/// that band stays the same from step to step.
std::optional<Band> band_by_pieces(const Call& call, const std::vector<Piece>& pieces) {
  const auto top_left = common_band(pieces, [](const Piece& /*piece*/) { return Index{0}; });
  auto bottom_right = common_band(
      pieces, [](const Piece& piece) { return piece.keys.size() - piece.queries.size(); });
  if (bottom_right == top_left || !bottom_right) return top_left;
  const PositionsState& positions = Access::state(call.options.positions);
  if (top_left && positions.kind != PositionsState::Kind::bottom_right &&
      positions.q[0] == positions.kv[0])
    return top_left;
  bottom_right->is_bottom_right = true;
  return bottom_right;
}

void read_bits(const Call& call, const ErasedMask& mask, Plan& plan) {
  const Index heads = call.mask_traits.reads_head ? call.heads() : 1;
  plan.bit_sizes = {call.q.shape.batch, heads, ceil_div(plan.queries, word_bits), plan.keys};
  plan.bits.resize(to_size(product(plan.bit_sizes)));
  const MaskByIndex by_index(call, mask);
  const Four strides = contiguous_strides(plan.bit_sizes);
  for (Index plane = 0; plane < call.q.shape.batch * heads; ++plane) {
    const MaskTile all{
        plane / heads, plane / heads, plane % heads, {0, 0, plan.queries}, {0, 0, plan.keys}};
    for_each_part(all, {word_bits, word_bits}, [&](const MaskTile& tile) {
      const Index first = plane * strides[1] + tile.queries.index / word_bits * strides[2];
      if (by_index.classify(tile) != Visibility::hidden)
        by_index.fill(tile,
                      {&plan.bits[to_size(first + tile.keys.index)], to_size(tile.keys.count)});
    });
  }
}

/// Lengths change from step to step, so a graph is built for the next power of two.
Index rounded_up(Index size, Index most) {
  return std::min(most, static_cast<Index>(std::bit_ceil(to_size(size))));
}

void choose_sizes(const Call& call, Plan& plan) {
  constexpr Index least_keys = 128;
  Index queries = 1, keys = least_keys, longest_queries = 1, longest_keys = least_keys;
  for (const Piece& piece : plan.pieces) {
    queries = std::max(queries, piece.queries.end);
    keys = std::max(keys, piece.keys.end);
    longest_queries = std::max(longest_queries, piece.queries.size());
    longest_keys = std::max(longest_keys, piece.keys.size());
  }
  const bool is_packed = plan.form == Form::packed;
  plan.queries = is_packed ? call.q.shape.seq : rounded_up(queries, call.q.shape.seq);
  plan.keys = rounded_up(keys, key_axis(call));
  plan.sequences = is_packed ? rounded_up(std::ssize(plan.pieces), max_seq) : call.q.shape.batch;
  plan.longest_queries = is_packed ? rounded_up(longest_queries, plan.queries) : plan.queries;
  plan.longest_keys = is_packed ? rounded_up(longest_keys, plan.keys) : plan.keys;
}

Four bias_sizes(const Call& call, const Plan& plan, bool is_for_each_pair, bool needs_gradient) {
  // cuDNN would sum the gradient of a shared bias over padding too.
  const bool rows_differ = is_for_each_pair || call.bias.shape.batch > 1 ||
                           (needs_gradient && plan.form == Form::padded);
  const bool heads_differ =
      call.bias.shape.heads > 1 || plan.bit_sizes[1] > 1 || !call.bias_factors().empty();
  const bool queries_differ = is_for_each_pair || call.bias.shape.queries > 1 || needs_gradient;
  return {rows_differ ? call.q.shape.batch : 1, heads_differ ? call.heads() : 1,
          queries_differ ? plan.queries : 1, plan.keys};
}

}  // namespace

Plan make_plan(const HostArguments& arguments, const ErasedMask& mask, bool needs_bias_gradient) {
  const Call& call = arguments.call;
  const MaskParts& parts = arguments.parts;
  if (is_empty(call.q.shape)) return {};
  auto documents = parts.segments ? documents_of(call, parts) : std::nullopt;
  const bool needs_bits = !parts.is_whole || (parts.segments && !documents);
  Plan plan{documents ? std::move(*documents) : sequences_of(call, parts.band)};
  const std::vector<Piece>& pieces = plan.pieces;
  if (pieces.empty()) return plan;

  const auto starts_its_row = [](const Piece& piece) {
    return piece.queries.begin == 0 && piece.keys.begin == 0;
  };
  const auto fills_its_row = [&](const Piece& piece) {
    return piece.queries.size() == call.q.shape.seq && piece.keys.size() == key_axis(call);
  };
  const bool has_a_piece_a_row = std::ssize(pieces) == call.q.shape.batch;
  const bool are_whole =
      has_a_piece_a_row && std::ranges::all_of(pieces, fills_its_row) && !call.paged();
  // Beside a soft cap, cuDNN takes no lengths.
  const bool has_cap = call.options.soft_cap > 0;
  const bool are_rows =
      are_whole || (has_a_piece_a_row && std::ranges::all_of(pieces, starts_its_row) && !has_cap);
  std::optional<Band> band = band_by_pieces(call, pieces);
  // cuDNN's bias goes by rows, and not with its bottom-right band.
  const bool needs_bias = call.bias.given() || needs_bits || !band || (has_cap && !are_whole);
  if (needs_bias) {
    band = common_band(pieces,
                       [](const Piece& piece) { return piece.queries.begin - piece.keys.begin; });
  }
  plan.band = band.value_or(Band{});
  // Without lengths, cuDNN refuses a window or a bottom-right band for more queries than keys.
  const bool band_needs_lengths =
      (plan.band.left || plan.band.is_bottom_right) && call.q.shape.seq > key_axis(call);
  if (are_rows) {
    plan.form = are_whole && (has_cap || !band_needs_lengths) ? Form::dense : Form::padded;
  } else if (!needs_bias) {
    plan.form = Form::packed;
  }
  choose_sizes(call, plan);
  if (!needs_bias) return plan;

  if (!are_rows && plan.queries > plan.keys) plan.band.left.reset();
  if (needs_bits) read_bits(call, mask, plan);
  plan.bias_hides_by_pieces = !are_rows || !band;
  plan.bias_sizes =
      bias_sizes(call, plan, needs_bits || plan.bias_hides_by_pieces, needs_bias_gradient);
  return plan;
}

}  // namespace flashway::detail::cudnn

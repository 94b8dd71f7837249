// The inputs and options of a serialised call, as the library takes them.
#pragma once

#include <optional>

#include "call_reader.h"
#include "masks.h"

namespace flashway::python {

/// It borrows the reader's lists. The arrays that are left in the reader belong to the step.
class Request {
 public:
  detail::Call call{};
  BlockSizes backward_blocks{};
  AnyMask mask{};
  /// Whether the call has a mask other than Full.
  bool is_masked = false;

  explicit Request(CallReader& reader) {
    const Index version = reader.number();
    require(version == static_cast<Index>(codes::Format::version),
            "this compiled code was made by another release of flashway; compile it again");
    const std::array tensors{reader.array(), reader.array(), reader.array()};
    call.options.soft_cap = static_cast<float>(reader.reals.soft_cap);
    require(call.options.soft_cap != 0 || reader.reals.soft_cap == 0, "soft_cap is ",
            reader.reals.soft_cap, ", which is too small for a float");
    call.options.dropout.rate = static_cast<float>(reader.reals.dropout);
    for (auto field = reader.choice<Field>(); field != Field::mask;
         field = reader.choice<Field>()) {
      read_field(field, reader.number(), reader);
    }
    call.q = tensors[0].tensor(heads_first_);
    call.k = tensors[1].tensor(heads_first_);
    call.v = tensors[2].tensor(heads_first_);
    read_page_table(reader);
    if (positions_ == codes::PositionsKind::offset) {
      call.options.positions = Positions::offset(q_offset_, kv_offset_);
    } else if (positions_) {
      call.options.positions = Positions::bottom_right(kv_offset_);
    }
    const auto code = reader.choice<codes::MaskCode>();
    is_masked = code != codes::MaskCode::full;
    mask = read_mask(code, reader);
    call.mask_traits = mask.traits();
  }

  /// The output, and `lse` if it is wanted.
  void read_results(CallReader& reader) {
    call.out = next_tensor(reader);
    if (reader.has_arrays()) call.lse = reader.array().span<float>();
  }

  void read_lse(CallReader& reader) {
    const Span<const float> lse = reader.floats();
    call.lse = {const_cast<float*>(lse.data()), lse.size()};
  }

  detail::Tensor next_tensor(CallReader& reader) const {
    return reader.array().tensor(heads_first_);
  }

 private:
  using Field = codes::Field;

  void read_field(Field field, Index value, CallReader& reader) {
    using enum codes::Field;
    Options& options = call.options;
    // clang-format off
    switch (field) {
      case heads_first:          heads_first_ = true; break;
      case float_out:            break;  // The output's own type tells that.
      case relative_bias:        call.bias_before = value; [[fallthrough]];
      case bias:                 call.bias = reader.array().pairs(); break;
      case finite_bias_is_added: call.finite_bias_hides = false; break;
      case shared_sinks:         call.sinks = {reader.floats(), false}; break;
      case sinks_per_head:       call.sinks = {reader.floats(), true}; break;
      case scale:                options.scale = static_cast<float>(reader.reals.scale); break;
      case bias_order:           options.bias_order = static_cast<BiasOrder>(value); break;
      case precision:            options.precision = static_cast<Precision>(value); break;
      case q_block:              call.blocks.q = value; break;
      case kv_block:             call.blocks.kv = value; break;
      case backward_q_block:     backward_blocks.q = value; break;
      case backward_kv_block:    backward_blocks.kv = value; break;
      case alibi_slopes:         options.alibi_slopes = reader.floats(); break;
      case seed:                 options.dropout.seed = seed_of(reader.array()); break;
      case sequence_numbers:     call.sequence_numbers = reader.ints(); break;
      case head_numbers:         call.head_numbers = reader.ints(); break;
      case q_begins:             call.lengths.q.begins = reader.ints(); break;
      case q_ends:               call.lengths.q.ends = reader.ints(); break;
      case kv_begins:            call.lengths.kv.begins = reader.ints(); break;
      case kv_ends:              call.lengths.kv.ends = reader.ints(); break;
      case packed:               call.lengths.packed = true; break;
      case pages:                page_table_ = reader.array(); break;
      case positions:            positions_ = static_cast<codes::PositionsKind>(value); break;
      case q_offset:             q_offset_ = value; break;
      case q_offsets:            q_offset_ = reader.per_row(codes::PerRow{value}); break;
      case kv_offset:            kv_offset_ = value; break;
      case kv_offsets:           kv_offset_ = reader.per_row(codes::PerRow{value}); break;
      default: detail::refuse("the call has an option that this release of flashway does not know");
    }
    // clang-format on
  }

  static std::uint64_t seed_of(const Array& words) {
    std::uint64_t seed = 0;
    for (const std::uint64_t word : words.copied<std::uint64_t>())
      seed = std::rotl(seed, 32) ^ word;
    return seed;
  }

  /// A server's table may have many spare rows, which are not read.
  void read_page_table(CallReader& reader) {
    if (!page_table_) return;
    Index& rows = page_table_->shape[2];
    require(rows >= call.sequences(), "the page table has ", rows,
            " rows; expected one for each of ", call.sequences(), " sequences");
    rows = std::max<Index>(0, call.sequences());
    call.page_table = reader.ints_of(*page_table_);
    call.pages_per_row = page_table_->shape[3];
  }

  bool heads_first_ = false;
  std::optional<Array> page_table_;
  std::optional<codes::PositionsKind> positions_;
  PerRow q_offset_, kv_offset_;
};

}  // namespace flashway::python

// Reads the inputs and options of a call from a program.
#pragma once

#include "masks.h"
#include "program.h"

namespace flashway::python {

/// It borrows the program's lists. The arrays that are left in the program belong to the step.
struct Request {
  bool heads_first = false;
  detail::Call call{};
  BlockSizes backward_blocks{};
  AnyMask mask{};

  explicit Request(Program& program) : heads_first(program.flag()) {
    program.flag();  // Whether the output is float, which its own type tells.
    for (detail::Tensor* tensor : {&call.q, &call.k, &call.v}) *tensor = next_tensor(program);
    const Index bias_kind = program.number();  // 0 is none, 1 is by pair, and 2 is by distance.
    if (bias_kind != 0) call.bias = program.array().pairs();
    if (program.flag()) call.sinks = {program.floats(), program.flag()};
    if (bias_kind == 2) call.bias_before = program.number();
    read_options(program);
    read_places(program);
    mask = read_mask(program);
    call.mask_traits = mask.traits();
  }

  void read_lse(Program& program) {
    const Span<const float> lse = program.floats();
    call.lse = {const_cast<float*>(lse.data()), lse.size()};
  }

  detail::Tensor next_tensor(Program& program) const { return program.array().tensor(heads_first); }

 private:
  void read_options(Program& program) {
    Options& options = call.options;
    if (program.flag()) options.scale = static_cast<float>(program.reals.scale);
    options.soft_cap = static_cast<float>(program.reals.soft_cap);
    options.bias_order = program.choice<BiasOrder>();
    options.precision = program.choice<Precision>();
    call.blocks = {program.number(), program.number()};
    backward_blocks = {program.number(), program.number()};
    if (program.flag()) options.alibi_slopes = program.floats();

    options.dropout.rate = static_cast<float>(program.reals.dropout);
    // One number, or the 32-bit words of a key.
    const Ints seed = program.optional_ints();
    for (Index word = 0; word < seed.size(); ++word) {
      options.dropout.seed =
          std::rotl(options.dropout.seed, 32) ^ static_cast<std::uint64_t>(seed[word]);
    }
    call.sequence_numbers = program.optional_ints();
    call.head_numbers = program.optional_ints();
  }

  void read_places(Program& program) {
    call.lengths = {{program.optional_ints(), program.optional_ints()},
                    {program.optional_ints(), program.optional_ints()},
                    program.flag()};
    call.page_table = program.optional_ints();
    call.stated_pages_per_row = program.number();

    using Kind = detail::PositionsState::Kind;
    const auto kind = program.choice<Kind>();
    if (kind == Kind::unstated) return;
    const PerRow q = program.per_row();
    const PerRow kv = program.per_row();
    call.options.positions =
        kind == Kind::offset ? Positions::offset(q, kv) : Positions::bottom_right(kv);
  }
};

}  // namespace flashway::python

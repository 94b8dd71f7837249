// The C interface, in its shared library: the property test through it, and what is its own.
#include "flashway/c_api.h"

#include <thread>

#include "support/blocks.h"
#include "support/c_status.h"
#include "support/dense.h"
#include "support/random_problem.h"
#include "support/team.h"

namespace flashway::test {
namespace {

using MaskHandle = std::unique_ptr<flashway_mask, decltype(&flashway_mask_free)>;

template <class Make, class... Arguments>
MaskHandle made(Make make, Arguments... arguments) {
  flashway_mask* mask = nullptr;
  expect_ok(make(arguments..., &mask));
  return {mask, flashway_mask_free};
}

template <class Shape>
flashway_tensor in_c(const void* data, Index type, const Shape& shape, const Shape& strides) {
  flashway_tensor tensor{const_cast<void*>(data), type, {}, {}};
  std::ranges::copy(detail::as_array(shape), tensor.shape);
  std::ranges::copy(detail::as_array(strides), tensor.strides);
  return tensor;
}

template <class Shape>
flashway_tensor in_c(const detail::Erased<Shape>& tensor) {
  return in_c(tensor.data, static_cast<Index>(tensor.type), tensor.shape, tensor.strides);
}

flashway_ints in_c(const Ints& list) {
  const auto& state = detail::Access::state(list);
  if (state.element_bytes == 0) return {};
  return {list.empty() ? nullptr : state.data,
          state.element_bytes == 4 ? FLASHWAY_I32 : FLASHWAY_I64, state.size};
}

struct MaskMaker {
  Index heads;
  const MaskRecipe& recipe;

  MaskHandle make() const { return std::visit(*this, recipe.kind); }

  MaskHandle operator()(Full /*mask*/) const { return {nullptr, flashway_mask_free}; }
  MaskHandle operator()(Causal /*mask*/) const { return made(flashway_mask_causal); }
  MaskHandle operator()(Window w) const { return made(flashway_mask_window, w.left, w.right); }
  MaskHandle operator()(Chunked c) const { return made(flashway_mask_chunked, c.size); }
  MaskHandle operator()(const Prefix& prefix) const {
    const auto& length = detail::Access::state(prefix.length);
    return made(flashway_mask_prefix, length.value, in_c(length.values));
  }
  MaskHandle operator()(const Segments& s) const {
    return made(flashway_mask_segments, in_c(s.q), in_c(s.kv), static_cast<Index>(s.padding));
  }
  MaskHandle operator()(const DenseRecipe& dense) const {
    const auto wide = dense.element_bytes == 4 ? FLASHWAY_I32 : FLASHWAY_I64;
    const flashway_tensor tensor =
        in_c(dense.data, dense.element_bytes == 1 ? FLASHWAY_I8 : wide, dense.shape, dense.strides);
    return made(flashway_mask_dense, &tensor,
                dense.keep_dense ? FLASHWAY_KEEP_DENSE : FLASHWAY_PREFER_SEGMENTS);
  }
  MaskHandle operator()(const ListsRecipe& sparse) const {
    const flashway_tensor tensor =
        in_c(sparse.lists.data(), FLASHWAY_I32, sparse.lists.shape(), sparse.lists.strides());
    return made(flashway_mask_block_sparse, &tensor, sparse.size.q, sparse.size.kv);
  }
  MaskHandle operator()(const Neighborhood& n) const {
    return made(flashway_mask_neighborhood, 3 - std::ranges::count(n.grid, 0), n.grid.data(),
                n.window.data(), n.dilation.data());
  }
  MaskHandle operator()(const Rule& rule) const {
    const auto visible = [](void* context, Index sequence, Index head, Index query, Index key) {
      return (*static_cast<Rule*>(context))(sequence, head, query, key) ? 1 : 0;
    };
    return made(flashway_mask_predicate, +visible, static_cast<void*>(const_cast<Rule*>(&rule)));
  }
  MaskHandle operator()(Operation operation) const {
    const MaskHandle a = MaskMaker{heads, recipe.operands.front()}.make();
    const MaskHandle b = MaskMaker{heads, recipe.operands.back()}.make();
    if (operation == Operation::both) return made(flashway_mask_and, a.get(), b.get());
    if (operation == Operation::either) return made(flashway_mask_or, a.get(), b.get());
    if (operation == Operation::complement) return made(flashway_mask_not, a.get());
    std::vector<const flashway_mask*> each(detail::to_size(heads));
    for (std::size_t head = 0; head < each.size(); ++head)
      each[head] = (head % 2 == 0 ? a : b).get();
    return made(flashway_mask_per_head, each.data(), heads);
  }
};

template <class Float>
Float* or_null(Span<Float> list) {
  return list.empty() ? nullptr : list.data();
}

struct CallInC {
  flashway_inputs in{};
  flashway_outputs result{};
  flashway_options options{};

  explicit CallInC(const detail::Call& call) {
    const auto& [q, kv, packed] = call.lengths;
    in = {sizeof in,
          in_c(call.q),
          in_c(call.k),
          in_c(call.v),
          in_c(call.bias),
          or_null(call.sinks.logits),
          call.sinks.logits.size(),
          call.sinks.per_head ? 0 : 1,
          in_c(q.begins),
          in_c(q.ends),
          in_c(kv.begins),
          in_c(kv.ends),
          packed ? 1 : 0,
          in_c(call.page_table),
          call.pages_per_row.value_or(0),
          call.bias_before ? 1 : 0,
          call.bias_before.value_or(0),
          call.additive_mask ? 1 : 0,
          or_null(call.bias_factors())};
    result = {sizeof result, in_c(call.out), or_null(call.lse)};
    const Options& o = call.options;
    const detail::PositionsState& positions = detail::Access::state(o.positions);
    options.size = sizeof options;
    options.scale = o.scale ? &*o.scale : nullptr;
    options.soft_cap = o.soft_cap;
    options.dropout_rate = o.dropout.rate;
    options.dropout_seed = o.dropout.seed.value_or(0);
    options.bias_order = static_cast<Index>(o.bias_order);
    options.alibi_slopes = or_null(o.alibi_slopes);
    options.alibi_slope_count = o.alibi_slopes.size();
    options.positions = static_cast<Index>(positions.kind);
    options.q_offset = detail::Access::state(positions.q).value;
    options.kv_offset = detail::Access::state(positions.kv).value;
    options.q_offsets = in_c(detail::Access::state(positions.q).values);
    options.kv_offsets = in_c(detail::Access::state(positions.kv).values);
    options.precision = static_cast<Index>(o.precision);
    options.q_block = call.blocks.q;
    options.kv_block = call.blocks.kv;
    if (o.score == nullptr) return;
    options.score = [](void* /*context*/, float x, Index s, Index h, Index p, Index j) {
      return wavy_score(x, s, h, p, j);
    };
    options.score_derivative = [](void* /*context*/, float x, Index s, Index h, Index p, Index j) {
      return wavy_slope(x, s, h, p, j);
    };
  }

  template <class T>
  explicit CallInC(const Dense<T>& p) : CallInC(detail::describe(p.in, p.result, Full{}, {}, {})) {}

  flashway_status forward() const { return flashway_forward(&in, &result, &options); }
};

TEST(CInterface, EveryMixMatchesTheReferenceAndTheBitsOfCpp) {
  flashway_workspace* workspace = nullptr;
  expect_ok(flashway_workspace_create(&workspace));
  const auto binding = [&](const detail::Call& call, const detail::Extras& extras,
                           const MaskRecipe& recipe) {
    CallInC c(call);
    const MaskHandle mask = MaskMaker{call.heads(), recipe}.make();
    c.options.mask = mask.get();
    c.options.workspace = call.options.workspace != nullptr ? workspace : nullptr;
    if (extras.weights != nullptr) {
      const flashway_tensor weights = in_c(*extras.weights);
      return expect_ok(flashway_weights(&c.in, c.result.lse, &weights, &c.options));
    }
    const detail::GradientCall* const d = extras.d;
    if (d == nullptr) return expect_ok(c.forward());
    const flashway_gradients gradients{sizeof gradients, in_c(d->out),     or_null(d->lse),
                                       in_c(d->q),       in_c(d->k),       in_c(d->v),
                                       in_c(d->bias),    or_null(d->sinks)};
    expect_ok(flashway_backward(&c.in, &c.result, &gradients, &c.options));
  };
  for (std::uint64_t seed = 0; seed < case_count(); ++seed) {
    Choices choices(seed);
    const auto problem = draw_problem(choices);
    problem->run_through(binding);
    EXPECT_EQ(problem->faults(), "") << "seed " << seed << ": " << problem->description();
    const std::vector<std::byte> through_c = problem->result_bytes();
    problem->run(nullptr);
    EXPECT_TRUE(through_c == problem->result_bytes()) << "seed " << seed;
  }
  flashway_workspace_free(workspace);
}

TEST(CInterface, RefusesWhatTemplatesWouldNotCompileAndWhatItWouldIgnore) {
  Dense<bf16> p;
  const auto forward_with = [&](const auto& spoil) {
    CallInC call(p);
    spoil(call);
    return call.forward();
  };
  expect_refusal(forward_with([](CallInC& c) { c.in.v.type = FLASHWAY_F16; }),
                 "q is bf16 and v is f16");
  expect_refusal(forward_with([](CallInC& c) { c.in.q.type = FLASHWAY_I32; }), "q has type 4");
  expect_refusal(forward_with([](CallInC& c) { c.result.out.type = FLASHWAY_F16; }), "out is f16");
  expect_refusal(forward_with([](CallInC& c) { c.in.q_ends.count = 1; }), "q_ends has type 0");
  expect_refusal(forward_with([](CallInC& c) { c.options.q_offset = 1; }), "a query offset needs");
  expect_refusal(forward_with([](CallInC& c) { c.options.positions = 9; }), "positions is 9");
  expect_refusal(forward_with([](CallInC& c) { c.options.precision = Index{1} << 32; }),
                 "precision is");
  expect_refusal(forward_with([](CallInC& c) { c.options.threads = 2; }), "run_jobs");
  expect_refusal(forward_with([](CallInC& c) { c.in.size = 0; }), "inputs.size is 0");
  expect_refusal(forward_with([](CallInC& c) { c.in.size -= 24; }), "inputs.size is");
  expect_refusal(forward_with([](CallInC& c) { c.options.dropout_rate = 0.1f; }),
                 "dropout_seed is 0");
  static const std::array<int, 1> list{};
  static const std::array<float, 4> reals{};
  expect_refusal(forward_with([](CallInC& c) { c.in.page_table = in_c(Ints(list)); }),
                 "without pages_per_row");
  expect_refusal(forward_with([](CallInC& c) { c.in.kv_ends = {list.data(), FLASHWAY_I32, 0}; }),
                 "kv_ends has data but a count of 0");
  expect_refusal(forward_with([](CallInC& c) { c.in.sinks = reals.data(); }),
                 "sinks is given with a count of 0");
  expect_refusal(forward_with([](CallInC& c) { c.options.alibi_slopes = reals.data(); }),
                 "alibi_slopes is given with");
  expect_refusal(forward_with([](CallInC& c) { c.in.bias_head_factors = reals.data(); }),
                 "needs bias_is_additive_mask");
  expect_refusal(forward_with([](CallInC& c) { c.in.k.type = FLASHWAY_Q8_0; }), "k is q8_0");
  expect_refusal(forward_with([](CallInC& c) { c.in.q.type = FLASHWAY_Q8_0; }), "q has type 7");
  expect_refusal(flashway_forward(nullptr, nullptr, nullptr), "is a null pointer");
  expect_refusal(flashway_mask_causal(nullptr), "is a null pointer");
  EXPECT_TRUE(same_bits(p.out, poisoned<bf16>(std::ssize(p.out))));
}

TEST(CInterface, ANewerProgramsStructWorksUnlessItUsesANewField) {
  const Dense p;
  const CallInC call(p);
  struct {
    flashway_options known;
    std::int64_t added;
  } newer{call.options, 0};
  newer.known.size = sizeof newer;
  expect_ok(flashway_forward(&call.in, &call.result, &newer.known));
  newer.added = 1;
  expect_refusal(flashway_forward(&call.in, &call.result, &newer.known), "does not have");
}

TEST(CInterface, AnOlderProgramsStructsAreNotReadPastTheirEnds) {
  const Dense p;
  CallInC call(p);
  call.in.size = offsetof(flashway_inputs, bias_before) + 8;
  call.options.size = offsetof(flashway_options, score_context) + 8;
  call.in.bias_head_factors = p.q.data();
  call.options.team = reinterpret_cast<flashway_team*>(&call);
  call.options.threads = 1;
  expect_ok(call.forward());
  EXPECT_FALSE(std::isnan(p.out[0]));
}

// Old binaries depend on these. A new field goes after them.
static_assert(sizeof(flashway_tensor) == 80 && sizeof(flashway_ints) == 24);
static_assert(offsetof(flashway_inputs, bias_before) == 496 &&
              offsetof(flashway_outputs, lse) == 88 && offsetof(flashway_gradients, sinks) == 416 &&
              offsetof(flashway_options, score_context) == 208);

TEST(CInterface, StoresAMaskWithItsLengthsAndPositions) {
  const Dense want({.queries = 70, .keys = 100});
  const Dense got({.queries = 70, .keys = 100});
  const std::array<int, 1> keys{90};
  Inputs<float> padded = want.in;
  padded.lengths = Lengths::padded({}, keys);
  forward(padded, want.result, Causal{}, {.positions = Positions::bottom_right()});

  CallInC asked(got);
  const MaskHandle causal = made(flashway_mask_causal);
  asked.options.mask = causal.get();
  asked.options.positions = FLASHWAY_POSITIONS_BOTTOM_RIGHT;
  asked.in.kv_ends = in_c(Ints(keys));
  const std::array<Index, 4> shape{1, 1, 70, 100};
  const MaskHandle kept = made(flashway_mask_stored, shape.data(), &asked.in, &asked.options);
  CallInC call(got);
  call.options.mask = kept.get();
  expect_ok(call.forward());
  EXPECT_THAT(got.out, testing::Pointwise(testing::FloatNear(1e-6f), want.out));
}

TEST(CInterface, RunsOnTheCallersThreads) {
  Dense want({.queries = 600, .keys = 600});
  const Dense got({.queries = 600, .keys = 600});
  want.run();
  int jobs = 0;
  CallInC call(got);
  call.options.threads = 3;
  call.options.run_context = &jobs;
  call.options.run_jobs = [](void* context, int count, void (*job)(void*, int), void* job_context) {
    *static_cast<int*>(context) += count;
    std::vector<std::thread> threads(static_cast<std::size_t>(count));
    for (std::thread& thread : threads) thread = std::thread(job, job_context, --count);
    for (std::thread& thread : threads) thread.join();
  };
  expect_ok(call.forward());
  EXPECT_EQ(jobs, 3);
  EXPECT_TRUE(same_bits(got.out, want.out));
}

TEST(CInterface, RunsOnATeam) {
  Dense want({.queries = 300, .keys = 300});
  const Dense got({.queries = 300, .keys = 300});
  want.run();
  CallInC call(got);
  std::atomic<int> barriers = 0;
  on_each_member(3, [&](const TeamMember& member) {
    std::function<void()> barrier = [&] {
      ++barriers;
      member.barrier();
    };
    const flashway_team_member self{
        sizeof self, member.number,
        3,           [](void* wait) { (*static_cast<std::function<void()>*>(wait))(); },
        &barrier,    member.shared};
    const auto lead = [](void* context, flashway_team* team) {
      static_cast<CallInC*>(context)->options.team = team;
      return static_cast<CallInC*>(context)->forward();
    };
    expect_ok(flashway_team_run(&self, member.number == 0 ? +lead : nullptr, &call));
    if (member.number == 0) call.options.soft_cap = -1;
    const flashway_status status = flashway_team_run(&self, lead, &call);
    if (member.number == 0) return expect_refusal(status, "soft_cap");
    EXPECT_EQ(status, FLASHWAY_FAILED);
  });
  EXPECT_TRUE(same_bits(got.out, want.out));
  EXPECT_EQ(barriers, 3 * (4 + 2));  // Two for the jobs, and two to end each operation.
}

TEST(CInterface, ReadsEachBlockFormat) {
  using enum detail::ElementType;
  Choices choices(1);
  const Dense want({.queries = 1, .dim = 64, .v_dim = 64});
  const Dense got({.queries = 1, .dim = 64, .v_dim = 64});
  for (const auto& [in_cpp, type] : {std::pair{q8_0, FLASHWAY_Q8_0},
                                     {q4_0, FLASHWAY_Q4_0},
                                     {q4_1, FLASHWAY_Q4_1},
                                     {q5_0, FLASHWAY_Q5_0},
                                     {q5_1, FLASHWAY_Q5_1},
                                     {iq4_nl, FLASHWAY_IQ4_NL}}) {
    const RandomTokens blocks(choices, in_cpp, {1, 140, 1, 64});
    detail::Call call = detail::describe(want.in, want.result, Full{}, {}, {});
    call.k = detail::erase(blocks.tensor.data, in_cpp, call.k.shape, Axes{0, 4, 2, 1});
    const Full all;
    detail::run_forward(call, detail::erase_mask(all, detail::validate_forward(call)));
    CallInC c(got);
    c.in.k = flashway_contiguous(blocks.tensor.data, type, 1, 70, 2, 64);
    expect_ok(c.forward());
    EXPECT_TRUE(same_bits(got.out, want.out)) << type;
  }
}

TEST(CInterface, MergesASixteenBitPartIntoAFloatTotal) {
  float total = 1;
  float total_lse = 0;
  const bf16 part = hwy::BF16FromF32(5);
  float part_lse = std::log(3.0f);
  const flashway_outputs first{sizeof first, flashway_contiguous(&total, FLASHWAY_F32, 1, 1, 1, 1),
                               &total_lse};
  const flashway_outputs second{sizeof second,
                                flashway_contiguous(&part, FLASHWAY_BF16, 1, 1, 1, 1), &part_lse};
  expect_ok(flashway_merge(&first, &second));
  EXPECT_FLOAT_EQ(total, 4);
  EXPECT_FLOAT_EQ(total_lse, std::log(4.0f));
  expect_refusal(flashway_merge(&second, &first), "first out is bf16");
}

}  // namespace
}  // namespace flashway::test

// The suite against the machine's peak and against naive attention, and shapes beside it.
#include "../examples/naive_attention.h"
#include "contest.h"
#include "machine.h"

namespace flashway::bench {
namespace {

void add_against_peak(const Shape& shape, Type type, Pass pass, bool dense) {
  const std::string variant = name_of(type) + "/" + name_of(pass);
  const auto make = [=] {
    const auto workload = Workload::make(shape, type);
    // The same work, so that both sides are exposed to noise for about as long.
    const double operations = workload->operations(pass);
    return Contest{operations_of(workload, pass),
                   [=] { return multiply_add_at_peak(operations, type == Type::bf16); }};
  };
  add_contest("suite/" + shape.name + "/" + variant, "GFLOP/s", "of_peak", make,
              dense ? variant : "");
}

Side naive_side(const Workload& workload, Executor* executor, int calls) {
  const Shape s = workload.shape;
  const double operations = workload.operations(Pass::forward);
  return [=, q = normal_floats(s.batch * s.queries * s.heads * s.dim),
          k = normal_floats(s.batch * s.keys * s.kv_heads * s.dim),
          v = normal_floats(s.batch * s.keys * s.kv_heads * s.v_dim),
          out = normal_floats(s.batch * s.queries * s.heads * s.v_dim)]() mutable {
    const naive::Problem problem{.q = q.data(),
                                 .k = k.data(),
                                 .v = v.data(),
                                 .out = out.data(),
                                 .batch = s.batch,
                                 .queries = s.queries,
                                 .keys = s.keys,
                                 .heads = s.heads,
                                 .kv_heads = s.kv_heads,
                                 .dim = s.dim,
                                 .v_dim = s.v_dim,
                                 .causal = s.masking == Masking::causal};
    const auto attend = [&](int job) { naive::attend(problem, job); };
    for (int call = 0; call < calls; ++call) {
      if (executor != nullptr) {
        executor->run(problem.jobs(), attend);
      } else {
        for (int job = 0; job < problem.jobs(); ++job) attend(job);
      }
    }
    return operations * calls;
  };
}

/// Speed for each visible operation, against that on another shape.
void add_beside(const std::string& name, const Shape& shape, const Shape& round) {
  for (const Pass pass : {Pass::forward, Pass::backward}) {
    add_contest("shape/" + name + "/" + name_of(pass), "GFLOP/s", "of_other_speed", [=] {
      return Contest{operations_of(Workload::make(shape, Type::f32), pass),
                     operations_of(Workload::make(round, Type::f32), pass)};
    });
  }
}

template <class Change>
Shape changed(const std::string& name, const Change& change) {
  Shape shape = suite_shape(name);
  change(shape);
  return shape;
}

}  // namespace

void add_suite() {
  for (const Type type : {Type::f32, Type::bf16, Type::f16}) {
    for (const Pass pass : {Pass::forward, Pass::backward}) {
      for (const Shape& shape : dense_suite()) add_against_peak(shape, type, pass, true);
      for (const char* name : {"packed", "window"})
        add_against_peak(suite_shape(name), type, pass, false);
    }
  }
  for (const Shape& shape : dense_suite()) {
    const auto make = [=] {
      const auto workload = Workload::make(shape, Type::f32);
      return Contest{operations_of(workload), naive_side(*workload, &default_executor(), 1)};
    };
    add_contest("naive/" + shape.name, "GFLOP/s", "times_naive", make, "f32/forward");
  }
  for (const Index bytes : {0, 16}) {
    add_contest(bytes == 0 ? "naive/small_step" : "naive/small_step_misaligned", "GFLOP/s",
                "times_naive", [=] {
                  constexpr int calls = 200;
                  const auto workload = Workload::make(
                      {.keys = 128, .dim = 64, .queries = 1, .misalignment = bytes}, Type::f32);
                  const auto steps = [=] {
                    for (int call = 0; call < calls; ++call) workload->run(Pass::forward);
                    return workload->operations(Pass::forward) * calls;
                  };
                  return Contest{steps, naive_side(*workload, nullptr, calls)};
                });
  }
}

void add_shape_costs() {
  const auto with_dims = [](Index qk_dim, Index v_dim) {
    return changed("long", [&](Shape& s) { s.dim = qk_dim, s.v_dim = v_dim; });
  };
  add_beside("dim_64_vs_128", with_dims(64, 64), with_dims(128, 128));
  add_beside("dim_192_128_vs_256", with_dims(192, 128), with_dims(256, 256));
  add_beside("dim_80_vs_64", with_dims(80, 80), with_dims(64, 64));
  add_beside("dim_96_vs_128", with_dims(96, 96), with_dims(128, 128));

  for (const auto& [odd, round] : {std::pair{197, 192}, {577, 576}, {1500, 1536}}) {
    const auto with_length = [](Index length) {
      return changed("bert", [&](Shape& s) {
        s.keys = length, s.batch = 4096 / detail::round_up(length, 256);
      });
    };
    add_beside("length_" + std::to_string(odd) + "_vs_" + std::to_string(round), with_length(odd),
               with_length(round));
  }
  add_beside("head_major", changed("full", [](Shape& s) { s.head_major = true; }),
             suite_shape("full"));
  add_beside("misaligned", changed("full", [](Shape& s) { s.misalignment = 16; }),
             suite_shape("full"));
  for (const Index group : {3, 5, 7, 14}) {
    add_beside("group_" + std::to_string(group) + "_vs_4",
               changed("long", [&](Shape& s) { s.heads = group, s.kv_heads = 1; }),
               suite_shape("long"));
  }
  add_beside("many_short_vs_bert", {"", 64, 12, 12, 32, 64}, suite_shape("bert"));
  for (const char* name : {"packed", "window"}) {
    add_beside(std::string(name) + "_vs_causal", suite_shape(name),
               changed(name, [](Shape& s) { s.masking = Masking::causal; }));
  }
}

}  // namespace flashway::bench

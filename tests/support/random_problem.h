// A random mix of every type, layout, length, mask and option.
#pragma once

#include <cstddef>
#include <cstdlib>
#include <memory>
#include <string>
#include <vector>

#include "flashway/reference/entry.h"
#include "support/random_mask.h"

namespace flashway::test {

struct ProblemSizes {
  Index shortest = 0;
  Index longest = 200;
  Index widest = 80;
  bool scattered = false;  ///< Each query sees a few keys, and some that none sees hold NaN.
};

class RandomProblem {
 public:
  virtual ~RandomProblem() = default;

  /// Poisons the results, then runs forward and, if the problem has them, backward and weights.
  virtual void run(Executor* executor) = 0;

  /// The same through a binding, which is called for each pass.
  using Binding =
      std::function<void(const detail::Call&, const detail::Extras&, const MaskRecipe&)>;
  virtual void run_through(const Binding& binding) = 0;

  /// After run(): what differs from the reference or was written outside a result. Empty if right.
  virtual std::string faults() const = 0;

  /// After run() has thrown: whether the call that threw left its results alone.
  virtual bool refused_cleanly() const = 0;

  virtual std::vector<std::byte> result_bytes() const = 0;
  virtual std::string description() const = 0;
};

/// The score function of the problems that have one, and its derivative, which changes its sign.
float wavy_score(float logit, Index sequence, Index head, Index query, Index key);
float wavy_slope(float logit, Index sequence, Index head, Index query, Index key);

/// How many random problems a test runs.
inline std::uint64_t case_count() {
  const char* const setting = std::getenv("FLASHWAY_TEST_CASES");
  return setting != nullptr ? std::stoull(setting) : 400;
}

/// With hostile choices, building a mask may throw Error.
std::unique_ptr<RandomProblem> draw_problem(Choices& choices, const ProblemSizes& sizes = {});

}  // namespace flashway::test

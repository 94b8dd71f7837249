#include "support/hostile_call.h"

#include "support/random_problem.h"

namespace flashway::test {

Verdict try_hostile_call(std::span<const std::uint8_t> bytes) {
  Choices choices(bytes);
  std::unique_ptr<RandomProblem> problem;
  try {
    problem = draw_problem(choices, {.longest = 70, .widest = 40});
    problem->run(nullptr);
  } catch (const Error& error) {
    const bool clean = problem == nullptr || problem->refused_cleanly();
    return {true, clean ? "" : std::string("written before ") + error.what()};
  }
  const std::string faults = problem->faults();
  return {false, faults.empty() ? "" : faults + problem->description()};
}

}  // namespace flashway::test

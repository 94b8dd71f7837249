// Calls on a team of threads that all enter the operation.
#include "support/team.h"

#include <atomic>

#include "flashway/paged_cache.h"
#include "support/dense.h"
#include "support/random_problem.h"

namespace flashway::test {
namespace {

/// Runs `lead` on a new team, and expects every member to learn that it succeeded.
template <class Lead>
void on_a_team(int members, const Lead& lead) {
  on_each_member(members,
                 [&](const TeamMember& member) { EXPECT_TRUE(run_on_team(member, lead)); });
}

TEST(Team, GivesTheBitsOfOneThread) {
  ThreadPool one(1);
  for (std::uint64_t seed = 0; seed < case_count() / 2; ++seed) {
    Choices choices(seed);
    const auto problem = draw_problem(choices, {.shortest = 60, .longest = 200});
    problem->run(&one);
    const std::vector<std::byte> alone = problem->result_bytes();
    on_a_team(1 + static_cast<int>(seed % 9), [&](Executor& team) { problem->run(&team); });
    EXPECT_TRUE(problem->result_bytes() == alone) << seed << ": " << problem->description();
  }
}

TEST(Team, SharesOutTheHeadsOfAPagedCacheWithTheSameBits) {
  Dense p({.queries = 1, .keys = 300, .heads = 24, .kv_heads = 8, .dim = 64, .v_dim = 64});
  for (const CacheType type : {CacheType::bf16, CacheType::int8, CacheType::int4}) {
    PagedCache cache({.kv_heads = 8, .dim = 64, .keys = type, .values = type, .max_tokens = 512});
    const std::array ids{cache.add_sequence()};
    cache.append(ids, {}, p.in.k, p.in.v);
    cache.attend<float>({.q = p.in.q, .sequences = ids}, p.result);
    const std::vector alone = p.out;
    on_a_team(8, [&](Executor& team) {
      cache.attend<float>({.q = p.in.q, .sequences = ids}, p.result, Full{}, {.executor = &team});
    });
    EXPECT_TRUE(same_bits(p.out, alone));
  }
}

TEST(Team, ShortDecodingKeepsThirtyTwoMembersBusy) {
  // Each tile waits until that many threads are inside one, which fewer tasks could never bring
  // about. CTest's time-out catches that.
  Barrier inside(32);
  struct Waiter {
    Barrier* inside;
    static MaskTraits traits() { return Full::traits(); }
    static Visibility classify(const MaskTile& /*tile*/) { return Visibility::partial; }
    void fill(const MaskTile& tile, KeyBits bits) const {
      Full::fill(tile, bits);
      if (tile.keys.index % 256 == 0) inside->wait();
    }
  };
  Dense p({.queries = 1, .keys = 1024, .heads = 32, .kv_heads = 8, .dim = 128, .v_dim = 128});
  forward(p.in, p.result);
  const std::vector alone = p.out;
  on_a_team(64,
            [&](Executor& team) { forward(p.in, p.result, Waiter{&inside}, {.executor = &team}); });
  EXPECT_TRUE(same_bits(p.out, alone));
}

TEST(Team, EveryMemberLearnsOfARefusalAndTheTeamGoesOn) {
  Dense p;
  std::atomic<int> told = 0;
  on_each_member(4, [&](const TeamMember& member) {
    try {
      told += run_on_team(member,
                          [&](Executor& team) { p.run({}, {.soft_cap = -1, .executor = &team}); })
                  ? 0
                  : 1;
    } catch (const Error&) {
      EXPECT_EQ(member.number, 0);
      ++told;
    }
    EXPECT_TRUE(run_on_team(
        member, [&](Executor& team) { EXPECT_TRUE(p.is_right({}, {.executor = &team})); }));
  });
  EXPECT_EQ(told, 4);
}

TEST(Team, RunsEachJobOnceAlsoFromInsideAJob) {
  std::vector<std::atomic<int>> runs(30);
  on_a_team(3, [&](Executor& team) {
    team.run(10, [&](int outer) {
      team.run(3, [&](int inner) { ++runs[detail::to_size(3 * outer + inner)]; });
    });
  });
  EXPECT_TRUE(std::ranges::all_of(runs, [](const std::atomic<int>& count) { return count == 1; }));
}

TEST(Team, RefusesAMemberThatIsNotWhole) {
  const auto enter = [](const TeamMember& member) { run_on_team(member, [](Executor&) {}); };
  EXPECT_THAT([&] { enter({.number = 2, .members = 2}); }, is_refused("is number 2 of 2"));
  EXPECT_THAT([&] { enter({}); }, is_refused("needs a barrier"));
}

}  // namespace
}  // namespace flashway::test

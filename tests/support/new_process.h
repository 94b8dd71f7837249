// For what flashway settles once in a process, such as its default pool.
#pragma once

#include <gtest/gtest.h>

#include <cstdlib>

namespace flashway::test {

/// Runs `check` in a process that has made no call yet.
template <class Check>
void expect_in_a_new_process(const Check& check) {
  GTEST_FLAG_SET(death_test_style, "threadsafe");
  EXPECT_EXIT(std::exit(check() ? 0 : 1), testing::ExitedWithCode(0), "");
}

}  // namespace flashway::test

// What the tests of the C interface expect of a status.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>

#include "flashway/c_api.h"

namespace flashway::test {

inline void expect_ok(flashway_status status) {
  EXPECT_EQ(status, FLASHWAY_OK) << flashway_last_error();
}

inline void expect_refusal(flashway_status status, const std::string& words) {
  EXPECT_EQ(status, FLASHWAY_INVALID_ARGUMENT);
  EXPECT_THAT(flashway_last_error(), testing::HasSubstr(words));
}

}  // namespace flashway::test

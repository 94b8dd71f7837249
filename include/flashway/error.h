// How bad arguments are reported.
#pragma once

#if __cplusplus < 202002L
#error "flashway needs C++20 (-std=c++20). Older C++ can use the C interface, flashway/c_api.h."
#endif

#include <sstream>
#include <stdexcept>

namespace flashway {

/// Thrown for a bad argument, before anything is written.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

namespace detail {

/// Throws an Error whose message is the parts, printed one after another.
template <class... Parts>
[[noreturn]] void refuse(const Parts&... parts) {
  std::ostringstream message;
  ((message << "flashway: ") << ... << parts);
  throw Error(message.str());
}

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (!condition) refuse(parts...);
}

}  // namespace detail
}  // namespace flashway

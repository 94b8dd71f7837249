// How bad arguments are reported.
#pragma once

#if __cplusplus < 202002L
#error "flashway needs C++20 (-std=c++20). Older C++ can use the C interface, flashway/c_api.h."
#endif

#include <initializer_list>
#include <sstream>
#include <stdexcept>

namespace flashway {

/// Thrown for a bad argument, before anything is written.
class Error : public std::invalid_argument {
 public:
  using std::invalid_argument::invalid_argument;
};

namespace detail {

/// A part of a message with its type erased, so that each message compiles no code to print it.
struct MessagePart {
  const void* value;
  void (*print)(std::ostream& stream, const void* value);
};

template <class T>
void print_part(std::ostream& stream, const void* value) {
  stream << *static_cast<const T*>(value);
}

inline void print_text(std::ostream& stream, const void* text) {
  stream << static_cast<const char*>(text);
}

inline MessagePart part_of_message(const char* text) { return {text, &print_text}; }

template <class T>
MessagePart part_of_message(const T& value) {
  return {static_cast<const void*>(&value), &print_part<T>};
}

[[noreturn, gnu::cold]] inline void throw_error(std::initializer_list<MessagePart> parts) {
  std::ostringstream message;
  message << "flashway: ";
  for (const MessagePart& part : parts) part.print(message, part.value);
  throw Error(message.str());
}

/// Throws an Error whose message is the parts, printed one after another. They are taken by value,
/// so that texts of all lengths share one instance.
template <class... Parts>
[[noreturn, gnu::cold, gnu::noinline]] void refuse(Parts... parts) {  // NOLINT(*-value-param)
  throw_error({part_of_message(parts)...});
}

template <class... Parts>
void require(bool condition, Parts... parts) {
  if (!condition) refuse(parts...);  // NOLINT(*-value-param)
}

}  // namespace detail
}  // namespace flashway

// Turns exceptions into status codes, with messages that spell the arguments as Python does.
#pragma once

#include <string>
#include <string_view>
#include <utility>

#include "../../c/status.h"

namespace flashway::python {

inline std::string in_python_spelling(std::string message) {
  static constexpr std::pair<std::string_view, std::string_view> spellings[] = {
      {"Options::positions: Positions::bottom_right()", "positions=\"bottom_right\""},
      {"Positions::top_left()", "\"top_left\""},
      {", a relative bias or a score function", " or a relative bias"},
      {"Precision::int8", "precision=\"int8\""},
      {"RequireSegments", "policy=\"require_segments\""},
      {"Gradients::", "the gradient of "},
      {"TuneOptions::", ""},
      {"Options::", ""},
      {"::", "."},
  };
  for (const auto& [in_cpp, in_python] : spellings) {
    for (auto at = message.find(in_cpp); at != std::string::npos; at = message.find(in_cpp, at)) {
      message.replace(at, in_cpp.size(), in_python);
    }
  }
  return message;
}

template <class Work>
flashway_status guarded(const Work& work) noexcept {
  return c::guarded([&] {
    try {
      work();
    } catch (const Error& error) {
      throw Error(in_python_spelling(error.what()));
    }
  });
}

}  // namespace flashway::python

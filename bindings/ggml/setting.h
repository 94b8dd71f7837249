// What the environment variable FLASHWAY_GGML asks for.
#pragma once

#include <cstdlib>
#include <string_view>

namespace flashway::ggml {

/// Its words, with commas between them.
struct Setting {
  static constexpr const char* expected = "0, 1, exact or count, or a list such as exact,count";

  Setting() {
    const char* const given = std::getenv("FLASHWAY_GGML");
    if (given == nullptr || *given == '\0') return;
    text = given;
    bool says_on = false;
    for (std::string_view rest = text;;) {
      const std::string_view word = rest.substr(0, rest.find(','));
      if (word == "0") {
        is_off = true;
      } else if (word == "1") {
        says_on = true;
      } else if (word == "exact") {
        is_exact = true;
      } else if (word == "count") {
        counts = true;
      } else {
        is_valid = false;
      }
      if (word.size() == rest.size()) break;
      rest.remove_prefix(word.size() + 1);
    }
    // ggml's own kernel rounds, so it cannot be exact.
    if (is_off && (says_on || is_exact)) is_valid = false;
  }

  const char* text = "";
  bool is_valid = true, is_off = false, is_exact = false, counts = false;
};

}  // namespace flashway::ggml

// Text as paragraphs of bytes, packed into rows.
#pragma once

#include <Eigen/Core>
#include <filesystem>
#include <fstream>
#include <iterator>
#include <random>
#include <regex>
#include <sstream>
#include <stdexcept>
#include <string>
#include <utility>
#include <vector>

namespace train {

/// Starts and ends a paragraph, within which there is no other.
inline constexpr int separator = '\n';

/// Rows of equal length, one after another.
struct Batch {
  Eigen::Index rows = 1;
  std::vector<int> bytes{};
  std::vector<int> next_bytes{};
  std::vector<int> segments{};  ///< Which paragraph each byte is from.
};

/// A file's bytes without a byte-order mark, and with "\n" for every kind of line end.
inline std::string read_text(const std::filesystem::path& path) {
  std::ifstream file(path, std::ios::binary);
  if (!file || std::filesystem::is_directory(path))
    throw std::runtime_error("cannot read " + path.string());
  std::string text(std::istreambuf_iterator<char>(file), {});
  if (text.find('\0') != std::string::npos || text.starts_with("\xFF\xFE") ||
      text.starts_with("\xFE\xFF"))
    throw std::runtime_error(path.string() + " is UTF-16, UTF-32 or not text; save it as UTF-8");
  if (text.starts_with("\xEF\xBB\xBF")) text.erase(0, 3);
  return std::regex_replace(text, std::regex("\r\n?"), "\n");
}

class Corpus {
 public:
  /// Blank lines part the paragraphs, and each run of white space becomes one space.
  void read(const std::filesystem::path& path) {
    std::istringstream lines(read_text(path));
    bool in_paragraph = false;
    for (std::string line; std::getline(lines, line);) {
      std::istringstream words(line);
      const bool continues = std::exchange(in_paragraph, false);
      for (std::string word; words >> word; in_paragraph = true) {
        (continues || in_paragraph ? paragraphs_.back() += ' ' : paragraphs_.emplace_back()) +=
            word;
      }
    }
  }

  std::size_t paragraphs() const { return paragraphs_.size(); }

  /// Fills each row with random paragraphs, and cuts off the last.
  Batch draw(Eigen::Index rows, std::size_t row_length, std::mt19937& generator) const {
    if (paragraphs_.empty()) throw std::runtime_error("there is no text to train on");
    Batch batch{rows};
    for (int segment = 0; batch.bytes.size() < static_cast<std::size_t>(rows) * row_length;
         ++segment) {
      int previous = separator;
      for (const char letter : paragraphs_[generator() % paragraphs_.size()] + char{separator}) {
        batch.bytes.push_back(previous);
        batch.next_bytes.push_back(previous = static_cast<unsigned char>(letter));
        batch.segments.push_back(segment);
        if (batch.bytes.size() % row_length == 0) break;
      }
    }
    return batch;
  }

 private:
  std::vector<std::string> paragraphs_;
};

}  // namespace train

// A file that keeps what a model has read of a prompt, so that the next run need not read it again.
//
// It holds 16 bytes that name it and its version, the model's fingerprint in 8, the tokens in 8
// each, a CRC-32C of the fingerprint and the tokens in 8, and what each layer's PagedCache saved.
// The tokens and each layer have their number of bytes before them. Version 1 lacks the CRC.
#pragma once

#include <future>

#include "llama.h"
#include "replace_file.h"

namespace llama {

class PromptCache {
 public:
  PromptCache(std::filesystem::path path, Model& model)
      : path_(std::move(path)),
        model_(model),
        fingerprint_(std::async(std::launch::async, &Model::fingerprint, &model)) {}

  /// Has a new model read `tokens`, with as many as it can from the file, and returns how many
  /// those were. Unless they were all, it replaces the file. It never replaces a file that it
  /// refuses.
  Index read(const std::vector<Index>& tokens) {
    const std::vector<Index> saved = load();
    const Index known = model_.go_back_to(std::ranges::mismatch(saved, tokens).in1 - saved.begin());
    if (known == std::ssize(tokens)) return known;

    require_room_beside(path_);
    model_.read({tokens.begin() + known, tokens.end()});
    replace_file(path_, [&](std::ofstream& file) { write(tokens, file); });
    return known;
  }

 private:
  static constexpr std::string_view magic = "flashway prompt";

  static std::uint64_t checksum_of(std::uint64_t fingerprint, std::vector<Index> tokens) {
    tokens.insert(tokens.begin(), static_cast<Index>(fingerprint));
    return flashway::detail::crc32c(tokens.data(), std::ssize(tokens) * Index{sizeof(Index)});
  }

  void write(const std::vector<Index>& tokens, std::ofstream& file) const {
    const auto put_number = [&](std::uint64_t number) {
      file.write(reinterpret_cast<const char*>(&number), sizeof number);
    };
    const auto put_part = [&](std::span<const std::byte> bytes) {
      put_number(bytes.size());
      file.write(reinterpret_cast<const char*>(bytes.data()), std::ssize(bytes));
    };
    file << magic << '2';
    put_number(fingerprint_.get());
    put_part(std::as_bytes(std::span(tokens)));
    put_number(checksum_of(fingerprint_.get(), tokens));
    for (Index layer = 0; layer < model_.config.layers; ++layer) put_part(model_.save(layer));
  }

  /// Returns the tokens that the model then has. An empty file, as mktemp makes, has none.
  std::vector<Index> load() {
    if (!std::filesystem::exists(path_)) return {};
    require(std::filesystem::is_regular_file(path_), path_.string(), " is no file");
    auto left = static_cast<Index>(std::filesystem::file_size(path_));
    if (left == 0) return {};
    std::ifstream file(path_, std::ios::binary);
    require(file.is_open(), path_.string(), " cannot be read");
    std::vector<std::byte> bytes;
    const auto take = [&](Index size) {
      require(0 <= size && size <= left, path_.string(), " is cut short or damaged");
      left -= size;
      bytes.resize(static_cast<std::size_t>(size));
      require(file.read(reinterpret_cast<char*>(bytes.data()), size).good(), path_.string(),
              " cannot be read");
      return std::span<const std::byte>(bytes);
    };
    const auto take_number = [&] {
      std::uint64_t number = 0;
      std::memcpy(&number, take(sizeof number).data(), sizeof number);
      return number;
    };
    const auto take_part = [&] { return take(static_cast<Index>(take_number())); };

    require(std::ranges::equal(take(std::min(left, std::ssize(magic))),
                               std::as_bytes(std::span(magic))),
            path_.string(), " is no prompt cache");
    const auto version = static_cast<char>(take(1)[0]);
    require(version == '1' || version == '2', path_.string(),
            " is damaged, or needs a later flashway");
    const std::uint64_t saved_from = take_number();
    const auto check_model = [&] {
      require(saved_from == fingerprint_.get(), path_.string(), " was saved from another model");
    };
    const std::span<const std::byte> listed = take_part();
    std::vector<Index> tokens(listed.size() / sizeof(Index));
    std::ranges::copy(listed.first(tokens.size() * sizeof(Index)),
                      reinterpret_cast<std::byte*>(tokens.data()));
    require(listed.size() % sizeof(Index) == 0 &&
                (version == '1' || take_number() == checksum_of(saved_from, tokens)),
            path_.string(), " is damaged: its tokens do not match their checksum");
    for (Index layer = 0; layer < model_.config.layers; ++layer) {
      try {
        require(model_.load(layer, take_part()) == std::ssize(tokens), path_.string(),
                " is damaged: a layer has another number of tokens");
      } catch (const flashway::Error& error) {
        check_model();
        throw std::runtime_error(path_.string() + ": " + error.what());
      } catch (...) {
        check_model();
        throw;
      }
    }
    check_model();
    require(left == 0, path_.string(), " is damaged: it goes on after its last layer");
    return tokens;
  }

  std::filesystem::path path_;
  Model& model_;
  /// The weights are hashed while the file is read.
  std::shared_future<std::uint64_t> fingerprint_;
};

}  // namespace llama

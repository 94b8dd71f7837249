// Reads a Hugging Face folder of config.json and safetensors.
#pragma once

#include <Eigen/Core>
#include <filesystem>
#include <fstream>
#include <map>
#include <nlohmann/json.hpp>
#include <set>
#include <sstream>
#include <string>
#include <vector>

namespace llama {

using Eigen::Index;
using Json = nlohmann::json;
using Matrix = Eigen::Matrix<float, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor>;

template <class... Parts>
void require(bool condition, const Parts&... parts) {
  if (condition) return;
  std::ostringstream message;
  (message << ... << parts);
  throw std::runtime_error(message.str());
}

/// Runs `read`, and puts the file's name before any complaint of the JSON library.
template <class Read>
auto reading(const std::filesystem::path& path, const Read& read) {
  std::ifstream file(path, std::ios::binary);
  require(file.is_open(), path.string(), " is missing or cannot be read");
  try {
    return read(file);
  } catch (const Json::exception& error) {
    throw std::runtime_error(path.string() + " is not valid: " + error.what());
  }
}

/// The tensors of a folder's model.safetensors, or else of the shards that its index names.
/// Other files, such as a second copy of the weights in another format, are no part of the model.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& folder) {
    for (const std::string& name : file_names(folder))
      reading(folder / name, [&](std::istream& file) { list_tensors(folder / name, file); });
  }

  bool has(const std::string& name) const { return unread_.contains(name); }

  /// A vector comes back as one row.
  Matrix take(const std::string& name, const std::vector<Index>& shape) {
    const auto node = unread_.extract(name);
    require(!node.empty(), "the checkpoint has no tensor ", name);
    const Stored& stored = node.mapped();
    require(stored.shape == shape, name, " has shape ", Json(stored.shape),
            ", but config.json implies ", Json(shape));
    if (stored.type == "BF16") return load<Eigen::bfloat16>(name, stored);
    if (stored.type == "F16") return load<Eigen::half>(name, stored);
    require(stored.type == "F32", name, " has the unsupported type ", stored.type,
            "; expected F32, BF16 or F16");
    return load<float>(name, stored);
  }

  /// A weight that the model leaves out would make its output wrong without a word.
  void require_all_taken() const {
    for (const auto& [name, stored] : unread_) {
      const bool derived = name.ends_with("rotary_emb.inv_freq");
      require(derived, "the checkpoint's tensor ", name, " is not supported");
    }
  }

 private:
  struct Stored {
    std::filesystem::path path;
    std::string type;
    std::vector<Index> shape;
    std::uint64_t start, bytes;
  };

  static std::set<std::string> file_names(const std::filesystem::path& folder) {
    if (std::filesystem::exists(folder / "model.safetensors")) return {"model.safetensors"};
    const std::filesystem::path index = folder / "model.safetensors.index.json";
    require(std::filesystem::exists(index), folder.string(),
            " has neither model.safetensors nor model.safetensors.index.json");
    return reading(index, [](std::istream& file) {
      const Json json = Json::parse(file);
      std::set<std::string> shards;
      for (const Json& shard : json.at("weight_map")) shards.insert(shard.get<std::string>());
      return shards;
    });
  }

  /// A file is the header's size as 8 little-endian bytes, a JSON header, and then the data.
  void list_tensors(const std::filesystem::path& path, std::istream& file) {
    const std::uint64_t file_size = std::filesystem::file_size(path);
    std::uint64_t header_size = 0;
    file.read(reinterpret_cast<char*>(&header_size), sizeof header_size);
    require(file && header_size <= file_size - sizeof header_size, path.string(),
            " is truncated or not a safetensors file: its header does not fit its ", file_size,
            " bytes");
    std::string text(header_size, ' ');
    file.read(text.data(), std::ssize(text));
    const std::uint64_t data_start = sizeof header_size + header_size;
    const Json header = Json::parse(text);
    for (const auto& [name, entry] : header.items()) {
      if (name == "__metadata__") continue;
      const auto [begin, end] = entry.at("data_offsets").get<std::array<std::uint64_t, 2>>();
      require(begin <= end && end <= file_size - data_start, path.string(), " is truncated: ", name,
              " ends at byte ", data_start + end, " of ", file_size);
      const Stored stored{path, entry.at("dtype"), entry.at("shape"), data_start + begin,
                          end - begin};
      require(unread_.emplace(name, stored).second, name, " is in more than one .safetensors file");
    }
  }

  template <class Scalar>
  static Matrix load(const std::string& name, const Stored& stored) {
    const Index rows = stored.shape.size() == 1 ? 1 : stored.shape.front();
    require(stored.bytes == static_cast<std::uint64_t>(rows * stored.shape.back()) * sizeof(Scalar),
            name, " has ", stored.bytes, " bytes, which do not fit its shape");
    Eigen::Matrix<Scalar, Eigen::Dynamic, Eigen::Dynamic, Eigen::RowMajor> values(
        rows, stored.shape.back());
    std::ifstream file(stored.path, std::ios::binary);
    file.seekg(static_cast<std::streamoff>(stored.start));
    file.read(reinterpret_cast<char*>(values.data()), static_cast<std::streamsize>(stored.bytes));
    require(file.good(), "cannot read ", name, " from ", stored.path.string());
    Matrix floats = values.template cast<float>();
    require(floats.array().isFinite().all(), name, " in ", stored.path.string(),
            " holds a NaN or an infinity");
    return floats;
  }

  std::map<std::string, Stored> unread_;
};

}  // namespace llama

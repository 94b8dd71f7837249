// A tensor of a graph's JSON, on the memory that is bound to it.
#pragma once

#include <bit>
#include <cstring>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>

#include "interpreter.h"

namespace flashway::test {

using detail::cudnn::Four;

/// The frontend writes a float as the hexadecimal digits of its bits.
inline double number_in(const nlohmann::json& value) {
  if (!value.is_string()) return value.get<double>();
  return std::bit_cast<float>(
      static_cast<std::uint32_t>(std::stoul(value.get<std::string>(), nullptr, 16)));
}

struct BoundGraph {
  const nlohmann::json& json;
  const detail::cudnn::Buffers& buffers;
  const BytesLeft& bytes_left;
};

class JsonTensor {
 public:
  JsonTensor(const BoundGraph& graph, Index uid) {
    const auto& all = graph.json.at("tensors");
    const auto& own =
        *std::find_if(all.begin(), all.end(), [&](const auto& t) { return t.at("uid") == uid; });
    using detail::cudnn::Type;
    const std::map<std::string, Type> types{{"FLOAT", Type::f32},
                                            {"BFLOAT16", Type::bf16},
                                            {"HALF", Type::f16},
                                            {"INT32", Type::int32},
                                            {"INT64", Type::int64}};
    type_ = types.at(own.at("data_type").get<std::string>());
    own.at("dim").get_to(sizes);
    own.at("stride").get_to(strides_);
    data_ = static_cast<std::byte*>(graph.buffers.at(detail::to_size(uid - 1)));
    elements_ = graph.bytes_left(data_) / bytes_of(type_);
    if (reinterpret_cast<std::uintptr_t>(data_) % 16 != 0)
      throw std::out_of_range("a misaligned tensor");
    if (own.contains("ragged_offset_uid"))
      offsets_ = std::make_shared<JsonTensor>(graph, own["ragged_offset_uid"].get<Index>());
  }

  bool is_ragged() const { return offsets_ != nullptr; }
  bool holds(const Four& at) const { return 0 <= offset(at) && offset(at) < elements_; }

  double operator()(Index a, Index b = 0, Index c = 0, Index d = 0) const {
    std::byte* const at = address({a, b, c, d});
    if (type_ == detail::cudnn::Type::int32) return *reinterpret_cast<const std::int32_t*>(at);
    if (type_ == detail::cudnn::Type::int64)
      return static_cast<double>(*reinterpret_cast<const Index*>(at));
    return detail::cudnn::Array{at, type_}.load({});
  }

  void set(const Four& at, double value) const {
    detail::cudnn::Array{address(at), type_}.store({}, static_cast<float>(value));
  }

  Four sizes{};  ///< [batch, heads, tokens, dim]

 private:
  Index offset(const Four& at) const {
    Index sum = offsets_ ? static_cast<Index>((*offsets_)(at[0])) : 0;
    for (std::size_t axis = offsets_ ? 1 : 0; axis < 4; ++axis)
      sum += sizes[axis] > 1 ? at[axis] * strides_[axis] : 0;
    return sum;
  }

  std::byte* address(const Four& at) const {
    if (!holds(at)) throw std::out_of_range("an element outside its allocation");
    return data_ + offset(at) * bytes_of(type_);
  }

  detail::cudnn::Type type_;
  Four strides_{};
  std::byte* data_;
  Index elements_;
  std::shared_ptr<JsonTensor> offsets_;
};

}  // namespace flashway::test

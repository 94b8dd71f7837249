// Building a graph compiles kernels, so each is kept for the next call of its shape.
#pragma once

#include <algorithm>
#include <cstdint>
#include <map>
#include <memory>
#include <optional>
#include <utility>

#include "graph.h"

namespace flashway::detail::cudnn {

class GraphCache {
 public:
  /// Beyond `capacity` shapes, the one that has gone unused the longest is dropped.
  explicit GraphCache(std::variant<cudnnContext*, DescribedGpu> gpu, std::size_t capacity = 256)
      : gpu_(std::move(gpu)), capacity_(capacity) {}

  /// Throws Error if cuDNN refuses the graph, which is remembered too.
  std::shared_ptr<const Graph> get(const GraphSpec& spec) {
    auto found = entries_.find(spec);
    if (found == entries_.end()) {
      Entry entry = build(spec);
      const auto last_use = [](const auto& item) { return item.second.last_use; };
      if (entries_.size() == capacity_)
        entries_.erase(std::ranges::min_element(entries_, {}, last_use));
      found = entries_.emplace(spec, std::move(entry)).first;
    }
    found->second.last_use = ++uses_;
    if (found->second.refusal) throw Error(*found->second.refusal);
    return found->second.graph;
  }

  std::size_t size() const { return entries_.size(); }

 private:
  struct Entry {
    std::shared_ptr<const Graph> graph{};
    std::optional<Error> refusal{};
    std::uint64_t last_use = 0;
  };

  Entry build(const GraphSpec& spec) const {
    try {
      return {.graph = std::make_shared<Graph>(spec, gpu_)};
    } catch (const Error& refusal) {
      return {.refusal = refusal};
    }
  }

  std::variant<cudnnContext*, DescribedGpu> gpu_;
  std::size_t capacity_;
  std::map<GraphSpec, Entry> entries_;
  std::uint64_t uses_ = 0;
};

}  // namespace flashway::detail::cudnn

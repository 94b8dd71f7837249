// A mask of your own: speculative decoding checks a tree of guessed tokens in one call. Each guess
// sees the prompt, its ancestors and itself.
#include <flashway/flashway.h>
#include <flashway/reference.h>

#include <Eigen/Core>
#include <iostream>
#include <vector>

namespace fw = flashway;

namespace {

/// The queries are the tree's nodes, with parents before their children. The keys are the prompt
/// and then the same nodes.
class TreeMask {
 public:
  /// The parent of a root is -1.
  TreeMask(fw::Index prompt, std::vector<fw::Index> parents)
      : prompt_(prompt), parents_(std::move(parents)) {}

  /// Hidden tiles are never loaded, and full ones are never masked.
  fw::Visibility classify(const fw::MaskTile& tile) const {
    if (tile.keys.index + tile.keys.count <= prompt_) return fw::Visibility::full;
    const bool all_later = tile.keys.index - prompt_ >= tile.queries.index + tile.queries.count;
    return all_later ? fw::Visibility::hidden : fw::Visibility::partial;
  }

  /// Sets bit i of a key's word if the tile's query i sees that key.
  void fill(const fw::MaskTile& tile, fw::KeyBits bits) const {
    fw::Index key = tile.keys.index;
    for (std::uint64_t& word : bits) word = key++ < prompt_ ? ~std::uint64_t{0} : 0;
    for (fw::Index i = 0; i < tile.queries.count; ++i) {
      for (fw::Index node = tile.queries.index + i; node >= 0;
           node = parents_[static_cast<std::size_t>(node)]) {
        const fw::Index j = prompt_ + node - tile.keys.index;
        if (0 <= j && j < tile.keys.count)
          bits[static_cast<std::size_t>(j)] |= std::uint64_t{1} << i;
      }
    }
  }

  static fw::MaskTraits traits() { return {.reads_query_positions = false, .reads_head = false}; }

  void check(const fw::MaskExtent& extent) const {
    if (extent.queries != std::ssize(parents_) || extent.keys != prompt_ + extent.queries) {
      throw fw::Error("TreeMask needs a query for each node, and a key for each token and node");
    }
  }

 private:
  fw::Index prompt_;
  std::vector<fw::Index> parents_;
};

static_assert(fw::Mask<TreeMask>);

}  // namespace

int main() {
  const fw::Index prompt = 256, nodes = 255, heads = 4, dim = 64;
  std::vector<fw::Index> parents{-1};
  for (fw::Index node = 1; node < nodes; ++node) parents.push_back((node - 1) / 2);
  const TreeMask mask(prompt, parents);
  std::cout << fw::TileMap(mask, nodes, prompt + nodes, {.tile = {.q = 32, .kv = 16}});

  const Eigen::VectorXf q = Eigen::VectorXf::Random(nodes * heads * dim);
  const Eigen::VectorXf kv = Eigen::VectorXf::Random((prompt + nodes) * dim);
  Eigen::VectorXf out(q.size());
  const auto cache = fw::bshd(kv.data(), 1, prompt + nodes, 1, dim);
  const fw::Inputs<float> in{.q = fw::bshd(q.data(), 1, nodes, heads, dim), .k = cache, .v = cache};
  const fw::Outputs<float> result{.out = fw::bshd(out.data(), 1, nodes, heads, dim)};
  fw::forward(in, result, mask);

  // The reference asks only fill(), so this also checks that classify() agrees with it.
  const fw::reference::Report report = fw::reference::check_forward(in, result, mask);
  std::cout << report;
  return report.ok() ? 0 : 1;
}

// tune, the checker, TileMap, stored and the layer.
#include <flashway/flashway.h>
#include <flashway/layer.h>
#include <flashway/reference.h>
#include <flashway/tune.h>

#include <sstream>

#include "check.h"

namespace fw = flashway;

int main() {
  const auto x = random_floats(128 * 16);
  auto out = unwritten(128 * 16);
  const auto tokens = [](auto& values) { return fw::bshd(values.data(), 1, 128, 1, 16); };
  const fw::Inputs<float> in{tokens(x), tokens(x), tokens(x)};
  const fw::Outputs<float> result{tokens(out)};

  const fw::Tuning found = fw::tune(in, fw::Causal{}, {}, {.seconds = 0.05});
  CHECK(!found.timings.empty());
  fw::forward(in, result, fw::stored(fw::Causal{}, {1, 1, 128, 128}), {}, found.forward);
  const fw::reference::Report report = fw::reference::check_forward(in, result, fw::Causal{});
  CHECK(report.ok() && !fw::reference::check_forward(in, result).ok());
  CHECK(fw::reference::compare(in.q, in.k).error == 0);

  std::ostringstream picture;
  picture << fw::TileMap(fw::Causal{}, 128, 128);
  CHECK(picture.str().starts_with("+.\n#+\n"));

  using Layer = fw::DotProductAttention<float>;
  Layer layer({.heads = 1, .kv_heads = 1, .dim = 16,
               .options = {.dropout = {.rate = 0.1f, .seed = 1}}});
  const Eigen::Map<const Layer::Matrix> q(x.data(), 128, 16);
  const Layer::Matrix dropped = layer.forward(q, q, q, {.batch = 1, .mask = fw::Causal{}});
  CHECK(layer.backward(dropped).v.norm() > 1 && !close({dropped.data(), out.size()}, out));
  layer.eval();
  CHECK(close({layer.forward(q, q, q, {.mask = fw::Causal{}}).data(), out.size()}, out));
  std::puts("the tools hold");
}

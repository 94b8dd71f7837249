// Flash attention for one causal head, forward and backward, in scalar C++. The library's loops in
// cpu/forward.h and cpu/backward.h take the same steps, under the same names.
#include <flashway/flashway.h>
#include <flashway/reference.h>

#include <algorithm>
#include <cmath>
#include <iostream>
#include <numeric>
#include <random>
#include <vector>

namespace {

constexpr int tokens = 192, dim = 24, query_block = 32, key_block = 16;
constexpr float scale = 0.2f;

using Rows = float[tokens][dim];
Rows q, k, v, out, d_out, d_q, d_k, d_v;
float lse[tokens];

float dot(const float* a, const float* b) { return std::inner_product(a, a + dim, b, 0.0f); }

/// to = keep · to + factor · from
void add(float* to, float factor, const float* from, float keep = 1) {
  for (int c = 0; c < dim; ++c) to[c] = keep * to[c] + factor * from[c];
}

/// One query's part of a tile: S = scale · K Qᵀ, and -∞ where the mask hides the key.
void scores(int query, int first_key, float (&tile)[key_block]) {
  for (int j = 0; j < key_block; ++j) {
    tile[j] = first_key + j <= query ? scale * dot(q[query], k[first_key + j]) : -INFINITY;
  }
}

/// A task is a block of queries against their keys. It never holds more than a tile of scores.
void forward(int first_query) {
  float max[query_block], sum[query_block] = {};  // m and l. The output so far is o.
  std::ranges::fill(max, -INFINITY);
  // Blocks that the mask hides from the whole task are skipped.
  for (int first_key = 0; first_key < first_query + query_block; first_key += key_block) {
    for (int lane = 0; lane < query_block; ++lane) {  // The library does these side by side.
      const int query = first_query + lane;
      float tile[key_block];
      scores(query, first_key, tile);
      // raise_max: m' = max(m, S), and rescale = exp(m - m')
      const float raised = std::max(max[lane], std::ranges::max(tile));
      const float rescale = std::exp(max[lane] - raised);
      max[lane] = raised;
      // weigh: P = exp(S - m'), and l = rescale · l + Σ P
      for (float& score : tile) score = std::exp(score - raised);
      sum[lane] = std::accumulate(tile, tile + key_block, rescale * sum[lane]);
      // accumulate: o = rescale · o + Vᵀ P
      for (int j = 0; j < key_block; ++j)
        add(out[query], tile[j], v[first_key + j], j == 0 ? rescale : 1);
    }
  }
  for (int lane = 0; lane < query_block; ++lane) {  // O = o / l and lse = m + log l
    for (float& channel : out[first_query + lane]) channel /= sum[lane];
    lse[first_query + lane] = max[lane] + std::log(sum[lane]);
  }
}

/// With lse known, each weight can be recomputed on its own, so there is no running maximum.
void backward(int first_query) {
  float delta[query_block];  // Δ = dO · O, which is Σ P ∘ dP without a pass over the keys.
  for (int lane = 0; lane < query_block; ++lane) {
    delta[lane] = dot(d_out[first_query + lane], out[first_query + lane]);
  }
  for (int first_key = 0; first_key < first_query + query_block; first_key += key_block) {
    for (int lane = 0; lane < query_block; ++lane) {
      const int query = first_query + lane;
      float tile[key_block];
      scores(query, first_key, tile);
      for (int j = 0, key = first_key; j < key_block; ++j, ++key) {
        const float d_weight = dot(d_out[query], v[key]);         // d_weights: dP = V dOᵀ
        const float weight = std::exp(tile[j] - lse[query]);      // softmax_gradient: P, and
        const float d_score = weight * (d_weight - delta[lane]);  //   dS = P ∘ (dP - Δ)
        add(d_v[key], weight, d_out[query]);                      // add_d_values: dV += P dO
        add(d_k[key], scale * d_score, q[query]);                 // add_d_keys: dK += dS Q
        add(d_q[query], scale * d_score, k[key]);                 // add_d_queries: dQ += dSᵀ K
      }
    }
  }
}

}  // namespace

int main() {
  std::mt19937 generator(1);
  std::normal_distribution<float> normal(0.5f, 1);
  for (Rows* rows : {&q, &k, &v, &d_out}) {
    for (auto& row : *rows) std::ranges::generate(row, [&] { return normal(generator); });
  }
  for (int query = 0; query < tokens; query += query_block) forward(query);
  for (int query = 0; query < tokens; query += query_block) backward(query);

  namespace fw = flashway;
  const auto view = [](Rows& rows) { return fw::bshd(&rows[0][0], 1, tokens, 1, dim); };
  const fw::Inputs<float> in{view(q), view(k), view(v)};
  const fw::Outputs<float> result{view(out), lse};
  const fw::Gradients<float> d{.out = view(d_out), .q = view(d_q), .k = view(d_k), .v = view(d_v)};
  const auto outputs = fw::reference::check_forward(in, result, fw::Causal{}, {.scale = scale});
  const auto gradients =
      fw::reference::check_backward(in, result, d, fw::Causal{}, {.scale = scale});
  std::cout << outputs << gradients;
  return outputs.ok() && gradients.ok() ? 0 : 1;
}

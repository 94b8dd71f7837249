#include "interpreter.h"

#include <Eigen/Core>
#include <optional>

#include "json_tensor.h"
#include "score_modifier.h"

namespace flashway::test {
namespace {

using Matrix = Eigen::MatrixXd;

class Attention {
 public:
  explicit Attention(const BoundGraph& graph) : node_(graph.json.at("nodes").at(0)) {
    for (const char* ports : {"inputs", "outputs"}) {
      for (const auto& port : node_.at(ports).items())
        tensors_.emplace(port.key(), JsonTensor(graph, port.value().get<Index>()));
    }
    if (has("Bias")) bias_ = &tensor("Bias");
    for (const auto& modifier : graph.json.value("modifiers", nlohmann::json::array()))
      modifiers_.emplace_back(modifier);
  }

  void run() {
    const Four& sizes = tensor("Q").sizes;
    for (batch_ = 0; batch_ < sizes[0]; ++batch_) {
      queries_ = length("SEQ_LEN_Q", sizes[2]);
      keys_ = length("SEQ_LEN_KV", most_keys());
      for (Index head = 0; head < sizes[1]; ++head) has("dO") ? backward(head) : forward(head);
    }
  }

 private:
  void forward(Index head) {
    const Matrix q = read_queries("Q", head), k = read_keys("K", head), v = read_keys("V", head);
    const Matrix logits =
        for_each_pair(q * k.transpose(), head, [](double logit, auto&&...) { return logit; });
    Matrix out = Matrix::Constant(q.rows(), v.cols(), NAN), stats = out.leftCols(1);
    for (Index i = 0; i < queries_ && k.rows() > 0; ++i) {
      const double max = logits.row(i).maxCoeff();
      const Matrix weights =
          (logits.row(i).array() - max).unaryExpr([](double x) { return std::exp(x); });
      out.row(i) = weights * v / weights.sum();
      stats(i, 0) = max + std::log(weights.sum());
    }
    write("O", head, out, queries_);
    write("Stats", head, stats, queries_);
  }

  void backward(Index head) {
    const Matrix q = read_queries("Q", head), k = read_keys("K", head), v = read_keys("V", head);
    const Matrix d_out = read_queries("dO", head), products = q * k.transpose();
    const Matrix delta = d_out.cwiseProduct(read_queries("O", head)).rowwise().sum();
    const Matrix d_weights = d_out * v.transpose();
    Matrix weights = products, d_scores = products;
    for_each_pair(products, head, [&](double logit, const Four& pair, PairValues& values) {
      const auto [b, h, i, j] = pair;
      weights(i, j) = std::exp(logit - tensor("Stats")(b, h, i));
      double d_logit = weights(i, j) * (d_weights(i, j) - delta(i, 0));
      if (has("dBias") && is_visible(i, j)) add_to_bias_gradient(pair, d_logit);
      if (modifiers_.size() > 1) d_logit = modifiers_[1](d_logit, pair, values);
      return d_scores(i, j) = scale_ * d_logit;
    });
    write("dQ", head, d_scores * k, queries_);
    const bool starts_a_group = head % group() == 0;
    d_k_ = (starts_a_group ? Matrix::Zero(k.rows(), k.cols()) : d_k_) + d_scores.transpose() * q;
    d_v_ = (starts_a_group ? Matrix::Zero(v.rows(), v.cols()) : d_v_) + weights.transpose() * d_out;
    write("dK", head / group(), d_k_, keys_);
    write("dV", head / group(), d_v_, keys_);
  }

  /// Returns visit(logit, pair, PairValues) for each product.
  template <class Visit>
  Matrix for_each_pair(Matrix products, Index head, const Visit& visit) const {
    PairValues values;
    for (Index i = 0; i < products.rows(); ++i) {
      for (Index j = 0; j < products.cols(); ++j) {
        const Four pair{batch_, head, i, j};
        double logit = scale_ * products(i, j);
        if (!modifiers_.empty()) logit = modifiers_[0](logit, pair, values);
        if (bias_ != nullptr) logit += (*bias_)(batch_, head, i, j);
        products(i, j) = visit(is_visible(i, j) ? logit : -HUGE_VAL, pair, values);
      }
    }
    return products;
  }

  bool is_visible(Index query, Index key) const {
    const Index distance = key - query - (is_bottom_right_ ? keys_ - queries_ : 0);
    return (!has_padding_ || (query < queries_ && key < keys_)) && (!left_ || distance > -*left_) &&
           (!right_ || distance <= *right_);
  }

  void add_to_bias_gradient(Four pair, double term) {
    for (std::size_t axis = 0; axis < 4; ++axis) pair[axis] %= tensor("dBias").sizes[axis];
    tensor("dBias").set(pair, d_bias_[pair] += term);
  }

  Matrix read_queries(const std::string& port, Index head) const {
    return read(tensor(port), queries_, tensor(port).sizes[2],
                [&](Index i, Index channel) { return Four{batch_, head, i, channel}; });
  }

  Matrix read_keys(const std::string& port, Index head) const {
    const Index page = tensor(port).sizes[2];
    return read(tensor(port), keys_, most_keys(), [&](Index j, Index channel) {
      if (!has("Page_table_K")) return Four{batch_, head / group(), j, channel};
      const double number = tensor("Page_table_" + port)(batch_, 0, j / page);
      return Four{static_cast<Index>(number), head / group(), j % page, channel};
    });
  }

  /// Whole tiles, with zeros past the end of a ragged tensor's memory.
  template <class Place>
  static Matrix read(const JsonTensor& from, Index length, Index most, const Place& place) {
    Matrix rows(std::min(most, detail::round_up(length, 64)), from.sizes[3]);
    for (Index i = 0; i < rows.rows(); ++i) {
      for (Index channel = 0; channel < rows.cols(); ++channel) {
        const Four at = place(i, channel);
        const bool is_past_the_end = i >= length && from.is_ragged() && !from.holds(at);
        rows(i, channel) = is_past_the_end ? 0 : from(at[0], at[1], at[2], at[3]);
      }
    }
    return rows;
  }

  void write(const std::string& port, Index head, const Matrix& rows, Index length) const {
    const JsonTensor& to = tensor(port);
    for (Index i = 0; i < (to.is_ragged() ? length : to.sizes[2]); ++i) {
      for (Index channel = 0; channel < to.sizes[3]; ++channel)
        to.set({batch_, head, i, channel}, i < length ? rows(i, channel) : NAN);
    }
  }

  bool has(const std::string& port) const { return tensors_.contains(port); }
  const JsonTensor& tensor(const std::string& port) const { return tensors_.at(port); }
  Index group() const { return tensor("Q").sizes[1] / tensor("K").sizes[1]; }

  Index length(const std::string& port, Index otherwise) const {
    return has(port) ? static_cast<Index>(tensor(port)(batch_)) : otherwise;
  }

  Index most_keys() const {
    return has("Page_table_K") ? node_.at("max_seq_len_kv").get<Index>() : tensor("K").sizes[2];
  }

  std::optional<Index> bound(const char* name) const {
    return node_.at(name).is_null() ? std::nullopt : std::optional(node_[name].get<Index>());
  }

  const nlohmann::json& node_;
  const double scale_ = number_in(node_.at("attn_scale_value"));
  const bool has_padding_ = node_.at("padding_mask");
  const bool is_bottom_right_ = node_.at("diagonal_alignment") == "BOTTOM_RIGHT";
  const std::optional<Index> left_ = bound("left_bound"), right_ = bound("right_bound");
  std::map<std::string, JsonTensor> tensors_;
  const JsonTensor* bias_ = nullptr;
  std::vector<ScoreModifier> modifiers_;

  Index batch_ = 0, queries_ = 0, keys_ = 0;  ///< Of the sequence at hand.
  Matrix d_k_, d_v_;
  std::map<Four, double> d_bias_;
};

}  // namespace

void interpret(const nlohmann::json& graph, const detail::cudnn::Buffers& buffers,
               const BytesLeft& bytes_left) {
  Attention({graph, buffers, bytes_left}).run();
}

}  // namespace flashway::test

// Runs the nodes of a graph's score modifier on one pair.
#pragma once

#include <cmath>
#include <functional>
#include <map>
#include <string>
#include <vector>

#include "json_tensor.h"

namespace flashway::test {

/// The values of a graph's virtual tensors at one pair, by their ids. The modifier of the gradient
/// reads those of the scores' too.
using PairValues = std::map<Index, double>;

class ScoreModifier {
 public:
  explicit ScoreModifier(const nlohmann::json& modifier)
      : input_(modifier.at("input")), output_(modifier.at("output")) {
    for (const auto& json : modifier.at("nodes")) {
      Node& node = nodes_.emplace_back();
      node.mode = json.contains("mode") ? json["mode"] : "BAND";
      node.axis =
          json.contains("axis") && !json["axis"].is_null() ? json["axis"].get<std::size_t>() : 0;
      for (const auto& port : json.at("inputs")) {
        if (!port[1].is_null()) node.inputs[port[0]] = reader_of(port[1]);
      }
      node.output = json.at("outputs")[0][1].at("uid");
      if (node.output == output_) break;  // The frontend appends its own nodes.
    }
  }

  double operator()(double input, const Four& pair, PairValues& values) const {
    values[input_] = input;
    for (const Node& node : nodes_) values[node.output] = result_of(node, pair, values);
    return values.at(output_);
  }

 private:
  using Reader = std::function<double(const PairValues&)>;

  struct Node {
    std::string mode;
    std::size_t axis;
    std::map<std::string, Reader> inputs;
    Index output;
  };

  static Reader reader_of(const nlohmann::json& tensor) {
    const Index uid = tensor.at("uid");
    if (tensor.at("is_pass_by_value").get<bool>())
      return [value = number_in(tensor["pass_by_value"].at("value"))](const PairValues&) {
        return value;
      };
    return [uid](const PairValues& values) { return values.at(uid); };
  }

  static double result_of(const Node& node, const Four& pair, const PairValues& values) {
    const auto in = [&](const std::string& port) {
      return node.inputs.contains(port) ? node.inputs.at(port)(values) : 0;
    };
    const std::string& mode = node.mode;
    if (mode == "BAND") {
      const double distance =
          static_cast<double>(pair[3] - pair[2]) - in("SEQ_LEN_KV") + in("SEQ_LEN_Q");
      const bool is_kept = node.inputs.contains("LeftBound") ? distance > -in("LeftBound")
                                                             : distance <= in("ShiftRightBound");
      return in(is_kept ? "X" : "B");
    }
    const double a = in("IN_0"), b = in("IN_1");
    if (mode == "ADD") return a + b;
    if (mode == "SUB") return a - b;
    if (mode == "MUL") return a * b;
    if (mode == "DIV") return a / b;
    if (mode == "TANH_FWD") return std::tanh(a);
    if (mode == "TANH_BWD") return a * (1 - std::tanh(b) * std::tanh(b));
    if (mode == "GEN_INDEX") return static_cast<double>(pair[node.axis]);
    if (mode == "CMP_GT") return static_cast<double>(a > b);
    if (mode == "CMP_GE") return static_cast<double>(a >= b);
    if (mode == "BINARY_SELECT") return in("IN_2") != 0 ? a : b;
    throw std::invalid_argument("a node of mode " + mode);
  }

  Index input_, output_;
  std::vector<Node> nodes_;
};

}  // namespace flashway::test

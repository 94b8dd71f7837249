// Runs one of cuDNN's attention graphs on the CPU, from the frontend's JSON and the bound buffers.
//
// Where cuDNN does not say what it does, this does the worst. It reads whole tiles past a
// sequence's end, multiplies hidden values by 0, and gives NaN for padding and for a row without
// keys.
#pragma once

#include <functional>
#include <nlohmann/json.hpp>

#include "graph.h"

namespace flashway::test {

/// The bytes from an address to the end of its allocation.
using BytesLeft = std::function<Index(const void*)>;

/// Throws std::out_of_range where a GPU would fault.
void interpret(const nlohmann::json& graph, const detail::cudnn::Buffers& buffers,
               const BytesLeft& bytes_left);

}  // namespace flashway::test

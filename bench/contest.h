// Every figure is a ratio within one run: two sides take turns, and each keeps its best rate.
#pragma once

#include <functional>
#include <memory>
#include <ostream>
#include <string>

#include "workload.h"

namespace flashway::bench {

/// Does some work, and returns how much: operations, bytes or calls.
using Side = std::function<double()>;

struct Contest {
  Side subject;
  Side yardstick;
};

/// Registers a benchmark that reports the subject's rate, in billions of `unit` a second, and its
/// ratio to the yardstick's. Ratios of one `group` get a geometric mean. `make` runs only if
/// chosen.
void add_contest(const std::string& name, const std::string& unit, const std::string& ratio,
                 const std::function<Contest()>& make, const std::string& group = "");

/// Counts the operations on visible pairs.
Side operations_of(const std::shared_ptr<Workload>& workload, Pass pass = Pass::forward);

void print_geometric_means(std::ostream& stream);

void add_suite();
void add_option_costs();
void add_shape_costs();
void add_patterns();
void add_cliffs();
void add_many_cores();
void add_decode();
void add_paged();
void add_scaling();
void add_delta_rule();
void add_indexer();
void add_top_k();

}  // namespace flashway::bench

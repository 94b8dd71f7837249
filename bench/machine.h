// What the machine can do at best, on all threads of the default executor.
#pragma once

#include <cstddef>
#include <span>

namespace flashway::bench {

/// Does about `operations` floating-point operations as independent multiply-adds in registers,
/// and returns how many exactly. Without a bf16 product on this CPU, `in_bf16` changes nothing.
double multiply_add_at_peak(double operations, bool in_bf16);

/// Loads every byte once. With a `page_bytes` that divides the size, pages come in a scattered
/// order.
void plain_read(std::span<const std::byte> bytes, std::size_t page_bytes = 0);

}  // namespace flashway::bench

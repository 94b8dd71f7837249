// Which instruction sets this CPU can run, and whether its narrow products are worth using.
#pragma once

#include <hwy/targets.h>

#include <atomic>
#include <cstdint>
#include <cstdlib>
#include <optional>
#include <string_view>

#include "flashway/detail/os/amx.h"
#include "flashway/detail/os/cpu.h"
#include "flashway/error.h"

namespace flashway::detail {

/// Highway's targets whose CPUs have AVX-512's bf16 instructions.
inline constexpr std::int64_t with_avx512_bf16 = HWY_AVX3_ZEN4 | HWY_AVX3_SPR;

/// Highway's bits of the targets that calls may use. Tests and benchmarks narrow it.
inline std::atomic<std::int64_t> allowed_targets = ~std::int64_t{0};

inline std::int64_t usable_targets() {
  // Asked once: CPUID takes microseconds in a virtual machine.
  static const std::int64_t supported = [] {
    const std::int64_t targets = hwy::SupportedTargets();
    // Asking resets the program's own dispatch, and Highway expects the caller to set it again.
    hwy::GetChosenTarget().Update(targets);
    return targets;
  }();
  return supported & allowed_targets.load(std::memory_order_relaxed);
}

/// By published peaks, the bf16 dot product does twice the work of float multiply-adds on AMD's and
/// Arm's cores, and half of it on Intel's Sapphire Rapids and Apple's M2. Timing it would let the
/// bits change from run to run.
constexpr bool bf16_product_is_faster(CpuMaker maker) {
  return maker == CpuMaker::amd || maker == CpuMaker::other_arm;
}

/// Tests set this, to run the bf16 matmuls on any CPU that the build has them for.
inline std::atomic<bool> insists_on_bf16_product = false;

/// The target on which a test build has those matmuls without the instruction.
#ifdef FLASHWAY_EMULATE_BF16_PRODUCT
inline constexpr std::int64_t emulates_bf16_product = HWY_AVX2;
#else
inline constexpr std::int64_t emulates_bf16_product = 0;
#endif

inline bool uses_bf16_product(bool is_native) {
  static const bool is_faster = bf16_product_is_faster(cpu_maker());
  return (is_native && is_faster) || insists_on_bf16_product.load(std::memory_order_relaxed);
}

/// Tests clear this, to run the other kinds on a CPU with AMX.
inline std::atomic<bool> allows_amx = true;

[[gnu::cold]] inline std::optional<bool> amx_setting() {
  const char* const given = std::getenv("FLASHWAY_AMX");
  if (given == nullptr || *given == '\0') return std::nullopt;
  const std::string_view text(given);
  require(text == "0" || text == "1", "FLASHWAY_AMX is \"", text, "\"; expected 0 or 1");
  return text == "1";
}

/// Linux's permission raises the least size of all signal stacks in the process, so ask this only
/// for a call that would gain. `is_built` says whether the running target has the AMX kind.
inline bool uses_amx(bool is_built) {
  static const std::optional<bool> setting = amx_setting();
  if (setting == false || !allows_amx.load(std::memory_order_relaxed)) return false;
  const char* obstacle = "flashway has it only with AVX-512, on x86-64 Linux";
  if (is_built) {
    static const char* const answer = amx::ask_for_permission();
    obstacle = answer;
  }
  require(obstacle == nullptr || !setting.has_value(), "FLASHWAY_AMX is 1, but ", obstacle);
  return obstacle == nullptr;
}

/// By published port counts, AVX2 multiplies int16 faster than floats, except on AMD's cores before
/// Zen 3, which is family 0x19.
constexpr bool avx2_int16_is_faster(CpuMaker maker, unsigned family) {
  return maker != CpuMaker::amd || family >= 0x19;
}

/// Tests and benchmarks clear this, to run as on the many CPUs that have AVX2 alone.
inline std::atomic<bool> allows_avx_vnni = true;

inline bool uses_avx_vnni() {
  return allows_avx_vnni.load(std::memory_order_relaxed) && has_avx_vnni();
}

/// Tests narrow this, to run as on older Arm CPUs.
inline std::atomic<unsigned> allowed_arm_features = ~0u;

inline bool uses(ArmFeature feature) {
  static const unsigned features = arm_features();
  return (features & allowed_arm_features.load(std::memory_order_relaxed) & feature) != 0;
}

/// By published peaks, Apple's cores gain nothing from the products of 2 × 2 matrices.
inline bool arm_matrices_are_faster() {
  static const bool are_faster = cpu_maker() == CpuMaker::other_arm;
  return are_faster;
}

}  // namespace flashway::detail

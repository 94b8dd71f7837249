// Runs a test on each instruction set that this build has and this machine can run.
#pragma once

#include <gtest/gtest.h>

#include <string>
#include <string_view>
#include <vector>

#include "flashway/attention.h"
#include "flashway/cpu/simd/kernels.h"
#include "flashway/cpu/simd/targets.h"

#ifdef __x86_64__
#include <cpuid.h>
#elif defined(__linux__)
#include <asm/hwcap.h>
#include <sys/auxv.h>
#endif
#ifdef __linux__
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace flashway::test {

struct Target {
  std::string name;
  std::int64_t allowed;
  bool bf16_product = false;
  unsigned arm_features = ~0u;
  bool amx = false;

  friend std::ostream& operator<<(std::ostream& stream, const Target& target) {
    return stream << target.name;
  }
};

/// What CPUID or Linux says, less the Arm features that a test has taken away. The library's own
/// choices are held to it.
struct Cpu {
  bool has_avx2 = false, has_avx512 = false, has_avx512_bf16 = false;
  bool has_avx512_vnni = false, has_avx_vnni = false, has_amx = false;
  bool is_amd = false, is_amd_before_zen3 = false;
  bool has_sdot = false, has_fmlal = false, has_bfmmla = false, has_usmmla = false;

  Cpu() {
#ifdef __x86_64__
    has_avx2 = __builtin_cpu_supports("avx2");
    has_avx512 = __builtin_cpu_supports("avx512vl");
    has_avx512_bf16 = __builtin_cpu_supports("avx512bf16") && __builtin_cpu_supports("avx512vbmi2");
    has_avx512_vnni = __builtin_cpu_supports("avx512vnni");
    is_amd = __builtin_cpu_is("amd");
    is_amd_before_zen3 = __builtin_cpu_is("amdfam15h") || __builtin_cpu_is("amdfam17h");
    unsigned a = 0, b = 0, c = 0, d = 0;
    has_avx_vnni = __get_cpuid_count(7, 1, &a, &b, &c, &d) != 0 && (a & 16) != 0;
#ifdef __linux__
    // ARCH_GET_XCOMP_SUPP gives the registers that Linux can grant, and asks for none.
    std::uint64_t supported = 0;
    has_amx = syscall(SYS_arch_prctl, 0x1021, &supported) == 0 && (supported >> 18 & 1) != 0;
#endif
#elif defined(__linux__)
    const unsigned allowed = detail::allowed_arm_features;
    has_sdot = (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0 && (allowed & detail::arm_dot) != 0;
    has_fmlal = (getauxval(AT_HWCAP) & HWCAP_ASIMDFHM) != 0 && (allowed & detail::arm_fhm) != 0;
    has_bfmmla = (getauxval(AT_HWCAP2) & HWCAP2_BF16) != 0 && (allowed & detail::arm_bf16) != 0;
    has_usmmla = (getauxval(AT_HWCAP2) & HWCAP2_I8MM) != 0 && (allowed & detail::arm_i8mm) != 0;
#endif
  }
};

inline bool runs_on(std::string_view target) { return active_target() == target; }
inline bool runs_on_avx512() { return std::string_view(active_target()).starts_with("AVX3"); }

// These say what the active instruction set has to choose, by the table in docs/api.md. They
// do not ask the library, so that a kind which is never chosen fails its tests.

inline bool multiplies_on_amx() { return Cpu().has_amx && runs_on_avx512() && detail::allows_amx; }

inline bool multiplies_in_bf16() {
  if (multiplies_on_amx()) return true;
  const bool on_x86 = runs_on("AVX3_ZEN4") || runs_on("AVX3_SPR");
  if (detail::insists_on_bf16_product) return on_x86 || Cpu().has_bfmmla || runs_on("AVX2");
  return (on_x86 && Cpu().is_amd) ||
         (Cpu().has_bfmmla && detail::cpu_maker() != detail::CpuMaker::apple);
}

inline bool multiplies_in_int16() {
  return runs_on_avx512() ? Cpu().has_avx512_vnni : runs_on("AVX2") && !Cpu().is_amd_before_zen3;
}

inline bool multiplies_in_int8() {
  if (runs_on("AVX2")) return detail::insists_on_bf16_product;
  return runs_on_avx512() ? Cpu().has_avx512_vnni : Cpu().has_usmmla;
}

inline std::vector<Target> runnable_targets() {
  std::vector<Target> targets;
  // As a Neoverse N1, an Apple M1 and a Cortex-A72 run.
  if (Cpu().has_fmlal) targets.push_back({"NEON_dot", -1, false, detail::arm_dot});
  if (Cpu().has_bfmmla)
    targets.push_back({"NEON_fhm", -1, false, detail::arm_dot | detail::arm_fhm});
  if (Cpu().has_sdot) targets.push_back({"NEON_plain", -1, false, 0});
  if (multiplies_on_amx()) {
    targets.push_back({.name = active_target() + std::string("_amx"), .allowed = -1, .amx = true});
  }
  detail::allows_amx = false;
  std::string last;
  // Forbidding Highway's bits from the best upward leaves each target in turn the best.
  for (int worst = 0; worst < 63; ++worst) {
    detail::allowed_targets = -(std::int64_t{1} << worst);
    if (std::exchange(last, active_target()) == active_target()) continue;
    targets.push_back({active_target(), detail::allowed_targets});
    const bool by_itself = multiplies_in_bf16();
    detail::insists_on_bf16_product = true;
    if (!by_itself && multiplies_in_bf16()) {
      targets.push_back({targets.back().name + "_bf16", detail::allowed_targets, true});
    }
    detail::insists_on_bf16_product = false;
  }
  detail::allowed_targets = -1;
  detail::allows_amx = true;
  return targets;
}

class OnEachTarget : public testing::TestWithParam<Target> {
 protected:
  void SetUp() override {
    detail::allowed_targets = GetParam().allowed;
    detail::insists_on_bf16_product = GetParam().bf16_product;
    detail::allowed_arm_features = GetParam().arm_features;
    detail::allows_amx = GetParam().amx;
    ASSERT_TRUE(GetParam().name.starts_with(active_target()));
  }
  void TearDown() override {
    detail::allowed_targets = -1;
    detail::insists_on_bf16_product = false;
    detail::allowed_arm_features = ~0u;
    detail::allows_amx = true;
  }
};

}  // namespace flashway::test

// NOLINTBEGIN(bugprone-macro-parentheses): the argument is a name.
#define FLASHWAY_SUITE_ON_EACH_TARGET(suite)                                                 \
  using suite = flashway::test::OnEachTarget;                                                \
  INSTANTIATE_TEST_SUITE_P(On, suite, testing::ValuesIn(flashway::test::runnable_targets()), \
                           testing::PrintToStringParamName())
// NOLINTEND(bugprone-macro-parentheses)

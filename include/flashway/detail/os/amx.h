// The right to use Intel's AMX, and a thread's configuration of its registers.
#pragma once

#include <array>
#include <cerrno>
#include <cstdint>
#include <cstring>

#if defined(__x86_64__) && defined(__linux__)
#define FLASHWAY_MAY_HAVE_AMX 1
#include <cpuid.h>
#include <sys/syscall.h>
#include <unistd.h>
#else
#define FLASHWAY_MAY_HAVE_AMX 0
#endif

namespace flashway::detail::amx {

/// The operand of LDTILECFG. Palette 0 means that the registers are not in use.
struct Configuration {
  std::uint8_t palette;
  std::array<std::uint8_t, 15> unused;
  std::array<std::uint16_t, 16> row_bytes;
  std::array<std::uint8_t, 16> rows;
};

#if FLASHWAY_MAY_HAVE_AMX

/// Asks Linux to let all threads of the process use the registers. Returns why they cannot, or
/// null. A forked child inherits the permission.
[[gnu::cold]] inline const char* ask_for_permission() {
  unsigned a = 0, b = 0, c = 0, d = 0;
  constexpr unsigned amx_bf16_and_tile = 1u << 22 | 1u << 24;
  __get_cpuid_count(7, 0, &a, &b, &c, &d);
  if ((d & amx_bf16_and_tile) != amx_bf16_and_tile) return "this CPU has no AMX";
  __get_cpuid_count(7, 1, &a, &b, &c, &d);
  if ((a & bit_AVX512BF16) == 0) return "this CPU has no AVX512-BF16";
  // Older system headers have no names for ARCH_REQ_XCOMP_PERM and XFEATURE_XTILEDATA.
  if (syscall(SYS_arch_prctl, 0x1023, 18) == 0) return nullptr;
  return errno == ENOSPC ? "a thread's signal stack is too small for AMX's registers"
                         : "this Linux does not grant AMX's registers";
}

inline Configuration configuration() {
  Configuration now{};
  asm volatile("sttilecfg {(%0)|[%0]}" : : "r"(&now) : "memory");
  return now;
}

/// Loading a configuration is slow, and zeroes the registers, so this loads only a new one.
inline void configure(const Configuration& wanted) {
  const Configuration now = configuration();
  if (std::memcmp(&now, &wanted, sizeof now) != 0)
    asm volatile("ldtilecfg {(%0)|[%0]}" : : "r"(&wanted) : "memory");
}

#else

inline const char* ask_for_permission() { return "flashway uses AMX only on x86-64 Linux"; }
inline Configuration configuration() { return {}; }
inline void configure(const Configuration& /*wanted*/) {}

#endif

/// Gives a thread its configuration back. ggml, for one, loads its own only once.
class KeptConfiguration {
 public:
  /// The instructions exist only on a CPU with AMX, so other calls must pass false.
  explicit KeptConfiguration(bool uses_amx)
      : uses_amx_(uses_amx), saved_(uses_amx ? configuration() : Configuration{}) {}
  KeptConfiguration(const KeptConfiguration&) = delete;
  KeptConfiguration& operator=(const KeptConfiguration&) = delete;
  ~KeptConfiguration() {
    if (uses_amx_) configure(saved_);
  }

 private:
  bool uses_amx_;
  Configuration saved_;
};

}  // namespace flashway::detail::amx

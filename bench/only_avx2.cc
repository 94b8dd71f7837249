// Preloaded into a program, this makes the CPU look like one that ends at AVX2. Several peers have
// no setting for that. Linux traps each CPUID, and the handler answers without the later features.
#include <asm/prctl.h>
#include <cpuid.h>
#include <sys/syscall.h>
#include <ucontext.h>
#include <unistd.h>

#include <csignal>
#include <cstdio>
#include <cstdlib>
#include <cstring>

namespace {

constexpr unsigned avx512_vp2intersect = 1U << 8;  // clang 19's <cpuid.h> has no name for it.

struct Answer {
  unsigned a = 0, b = 0, c = 0, d = 0;
  bool operator==(const Answer&) const = default;
};

Answer ask_cpu(unsigned leaf, unsigned subleaf) {
  Answer answer;
  __cpuid_count(leaf, subleaf, answer.a, answer.b, answer.c, answer.d);
  return answer;
}

Answer without_later_features(unsigned leaf, unsigned subleaf) {
  if (leaf != 7) return ask_cpu(leaf, subleaf);
  if (subleaf > 0) return {};  // AVX-VNNI, bf16, AVX10 and all that is newer.
  auto [a, b, c, d] = ask_cpu(leaf, subleaf);
  b &= ~(bit_AVX512F | bit_AVX512DQ | bit_AVX512IFMA | bit_AVX512CD | bit_AVX512BW | bit_AVX512VL);
  c &= ~unsigned{bit_AVX512VBMI | bit_AVX512VBMI2 | bit_AVX512VNNI | bit_AVX512BITALG |
                 bit_AVX512VPOPCNTDQ};
  d &= ~(avx512_vp2intersect | bit_AVX512FP16 | 1u << 22 | 3u << 24);  // The last are AMX's.
  return {a, b, c, d};
}

bool ends_at_avx2() {
  return ask_cpu(7, 0) == without_later_features(7, 0) && ask_cpu(7, 1) == Answer{};
}

bool allow_cpuid(bool is_allowed) {
  return syscall(SYS_arch_prctl, ARCH_SET_CPUID, is_allowed ? 1 : 0) == 0;
}

void answer_cpuid(int number, siginfo_t* /*info*/, void* context) {
  greg_t* const registers = static_cast<ucontext_t*>(context)->uc_mcontext.gregs;
  constexpr unsigned char cpuid[] = {0x0f, 0xa2};
  // NOLINTNEXTLINE(performance-no-int-to-ptr)
  if (std::memcmp(reinterpret_cast<void*>(registers[REG_RIP]), cpuid, sizeof cpuid) != 0) {
    ssignal(number, SIG_DFL);  // A real fault, which comes again and ends the program.
    return;
  }
  const auto leaf = static_cast<unsigned>(registers[REG_RAX]);
  const auto subleaf = static_cast<unsigned>(registers[REG_RCX]);
  allow_cpuid(true);
  const Answer answer = without_later_features(leaf, subleaf);
  allow_cpuid(false);
  registers[REG_RAX] = answer.a;
  registers[REG_RBX] = answer.b;
  registers[REG_RCX] = answer.c;
  registers[REG_RDX] = answer.d;
  registers[REG_RIP] += sizeof cpuid;
}

[[gnu::constructor]] void hide_later_features() {
  // A compiler that the program starts has a handler of its own for the trap.
  unsetenv("LD_PRELOAD");
  if (ends_at_avx2()) return;  // Many such CPUs cannot trap CPUID.
  struct sigaction action = {};
  action.sa_sigaction = answer_cpuid;
  action.sa_flags = SA_SIGINFO;
  sigaction(SIGSEGV, &action, nullptr);
  if (allow_cpuid(false)) return;
  std::fputs("--avx2 needs a CPU and a Linux that can trap CPUID (the flag cpuid_fault)\n", stderr);
  std::_Exit(1);
}

}  // namespace

/// LIBXSMM, which zentorch holds, would take the trap for a crash. glibc's ssignal is its signal.
// NOLINTNEXTLINE(readability-inconsistent-declaration-parameter-name)
extern "C" sighandler_t signal(int number, sighandler_t handler) noexcept {
  return number == SIGSEGV ? SIG_DFL : ssignal(number, handler);
}

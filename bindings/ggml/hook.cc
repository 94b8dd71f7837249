// What ggml's dispatcher calls in place of its own kernels, on every thread of its team.
//
// ggml opens each variant of its back end to ask whether this CPU can execute it, so nothing here
// may run when a library is loaded or unloaded: every static object is local to a function.
#include <ggml-cpu-impl.h>
#include <ggml-threading.h>
#include <ops.h>

#include <array>
#include <atomic>
#include <cstdio>

#include "flash_attn_ext.h"
#include "setting.h"
#ifdef FLASHWAY_GGML_DELTA_RULE
#include "gated_delta_net.h"
#endif
#ifdef FLASHWAY_GGML_INDEXER
#include "lightning_indexer.h"
#endif
#ifdef FLASHWAY_GGML_TOP_K
#include "top_k.h"
#endif

static_assert(std::is_same_v<decltype(ggml_compute_forward_flash_attn_ext),
                             void(const ggml_compute_params*, ggml_tensor*)>,
              "flashway does not know this ggml: its flash-attention kernel has other arguments");

namespace flashway::ggml {
namespace {

/// Below AVX2, ggml has 256-bit code and flashway does not.
constexpr bool has_wide_vectors = HWY_ARCH_X86 == 0 || HWY_STATIC_TARGET <= HWY_AVX2;

/// Where the calls went. It is printed at exit, when the program's log may be gone.
struct Tally {
  Tally() = default;
  Tally(const Tally&) = delete;
  Tally& operator=(const Tally&) = delete;

  ~Tally() {
    if (!Setting().counts) return;
    std::fprintf(stderr, "flashway: served %lld calls, and left %lld to ggml\n", served.load(),
                 left.load());
    for (std::size_t op = 0; op < served_of.size(); ++op) {
      if (op == GGML_OP_FLASH_ATTN_EXT || served_of[op] == 0) continue;
      std::fprintf(stderr, "flashway: %lld of those served were %s\n", served_of[op].load(),
                   ggml_op_name(static_cast<ggml_op>(op)));
    }
    if (has_seen_flash_attention) return;
    std::fputs(
        "flashway: no flash attention ran on the CPU. It may run on a GPU, or be turned off: try "
        "-fa on in llama.cpp, flash_attn=True in llama-cpp-python, or --diffusion-fa in "
        "stable-diffusion.cpp\n",
        stderr);
  }

  std::atomic<long long> served = 0, left = 0;
  std::array<std::atomic<long long>, GGML_OP_COUNT> served_of{};
  std::atomic<bool> has_seen_flash_attention = false;
};

Tally& tally() {
  static Tally calls;
  return calls;
}

/// Logs whether flashway is on, and why not.
bool announce(const Setting& setting) {
  if (!setting.is_valid) {
    GGML_LOG_ERROR("flashway: off, as FLASHWAY_GGML is \"%s\"; expected %s\n", setting.text,
                   Setting::expected);
    return false;
  }
  if (setting.is_off) return false;
  if (has_wide_vectors) {
    GGML_LOG_INFO("flashway: on, with %s; FLASHWAY_GGML=0 turns it off\n", active_target());
  } else {
    GGML_LOG_INFO("flashway: off, as this CPU back end is built without AVX2, FMA, F16C or BMI2\n");
  }
  return has_wide_vectors;
}

/// Since February 2026, ggml's tests can ask for its own kernel as their reference.
bool asks_for_own_kernel(const auto& params) {
  if constexpr (requires { params.use_ref; }) return params.use_ref;
  return false;
}

/// All threads get the same answer.
bool serve(const ggml_compute_params& params, const ggml_tensor& op,
           void (*compute)(const ggml_tensor&, const Setting&, Executor&, Workspace&)) {
  static const Setting setting;
  static const bool is_on = announce(setting);
  if (params.ith == 0 && op.op == GGML_OP_FLASH_ATTN_EXT) tally().has_seen_flash_attention = true;
  if (asks_for_own_kernel(params)) return false;
  if (!is_on || params.wsize < sizeof(void*)) {
    if (params.ith == 0) ++tally().left;
    return false;
  }
  try {
    const TeamMember member{params.ith, params.nth, [&] { ggml_barrier(params.threadpool); },
                            static_cast<void**>(params.wdata)};
    return run_on_team(member, [&](Executor& team) {
      thread_local Workspace workspace;
      compute(op, setting, team, workspace);
      ++tally().served;
      ++tally().served_of[op.op];
    });
  } catch (const std::exception& error) {
    if (tally().left++ == 0)
      GGML_LOG_WARN("%s, so ggml's own kernel runs such calls\n", error.what());
    return false;
  }
}

}  // namespace
}  // namespace flashway::ggml

extern "C" void flashway_critical_section_start();

/// The dispatcher's file calls this only from ggml_cpu_init, so only a variant that is in use
/// prints a tally, and it does so even if no call comes.
void flashway_critical_section_start() {
  flashway::ggml::tally();
  ggml_critical_section_start();
}

extern "C" decltype(ggml_compute_forward_flash_attn_ext) flashway_compute_forward_flash_attn_ext;

void flashway_compute_forward_flash_attn_ext(const ggml_compute_params* params, ggml_tensor* op) {
  if (!flashway::ggml::serve(*params, *op, flashway::ggml::flash_attn_ext)) {
    ggml_compute_forward_flash_attn_ext(params, op);
  }
}

#ifdef FLASHWAY_GGML_DELTA_RULE
extern "C" decltype(ggml_compute_forward_gated_delta_net) flashway_compute_forward_gated_delta_net;

void flashway_compute_forward_gated_delta_net(const ggml_compute_params* params, ggml_tensor* op) {
  if (!flashway::ggml::serve(*params, *op, flashway::ggml::gated_delta_net)) {
    ggml_compute_forward_gated_delta_net(params, op);
  }
}
#endif

#ifdef FLASHWAY_GGML_INDEXER
extern "C" decltype(ggml_compute_forward_lightning_indexer)
    flashway_compute_forward_lightning_indexer;

void flashway_compute_forward_lightning_indexer(const ggml_compute_params* params,
                                                ggml_tensor* op) {
  if (!flashway::ggml::serve(*params, *op, flashway::ggml::lightning_indexer)) {
    ggml_compute_forward_lightning_indexer(params, op);
  }
}
#endif

#ifdef FLASHWAY_GGML_TOP_K
extern "C" decltype(ggml_compute_forward_top_k) flashway_compute_forward_top_k;

void flashway_compute_forward_top_k(const ggml_compute_params* params, ggml_tensor* op) {
  if (!flashway::ggml::keeps_many(*op) ||
      !flashway::ggml::serve(*params, *op, flashway::ggml::top_k)) {
    ggml_compute_forward_top_k(params, op);
  }
}
#endif

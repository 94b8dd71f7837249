// What ggml's dispatcher calls in place of its own kernels, on every thread of its team.
#include <ggml-cpu-impl.h>
#include <ops.h>

#include <atomic>
#include <cstdio>
#include <cstdlib>
#include <string_view>

#include "flash_attn_ext.h"
#ifdef FLASHWAY_GGML_DELTA_RULE
#include "gated_delta_net.h"
#endif

static_assert(std::is_same_v<decltype(ggml_compute_forward_flash_attn_ext),
                             void(const ggml_compute_params*, ggml_tensor*)>,
              "flashway does not know this ggml: its flash-attention kernel has other arguments");

namespace flashway::ggml {
namespace {

/// Below AVX2, ggml has 256-bit code and flashway does not.
constexpr bool has_wide_vectors = HWY_ARCH_X86 == 0 || HWY_STATIC_TARGET <= HWY_AVX2;

/// What FLASHWAY_GGML asks for, and where the calls went.
class Switch {
 public:
  Switch() {
    const char* const given = std::getenv("FLASHWAY_GGML");
    const std::string_view setting = given != nullptr ? given : "";
    prints_counts_ = setting == "count";
    is_on_ = has_wide_vectors && (setting.empty() || setting == "1" || prints_counts_);
    if (is_on_) {
      GGML_LOG_INFO("flashway: on, with %s; FLASHWAY_GGML=0 turns it off\n",
                    hwy::TargetName(HWY_STATIC_TARGET));
    } else if (!has_wide_vectors) {
      GGML_LOG_INFO(
          "flashway: off, as this CPU back end is built without AVX2, FMA, F16C or BMI2\n");
    } else if (setting != "0") {
      GGML_LOG_ERROR("flashway: off, as FLASHWAY_GGML is \"%s\"; expected 0, 1 or count\n", given);
    }
  }
  Switch(const Switch&) = delete;
  Switch& operator=(const Switch&) = delete;

  /// The program's log may be gone by now.
  ~Switch() {
    if (!prints_counts_) return;
    std::fprintf(stderr, "flashway: served %lld calls, and left %lld to ggml\n", served_.load(),
                 refused_.load());
  }

  bool is_on() const { return is_on_; }
  void count_served() { ++served_; }

  void count_refused(const char* reason) {
    if (refused_++ == 0) GGML_LOG_WARN("%s, so ggml's own kernel runs such calls\n", reason);
  }

 private:
  bool is_on_;
  bool prints_counts_;
  std::atomic<long long> served_ = 0, refused_ = 0;
};

/// All threads get the same answer.
bool serve(const ggml_compute_params& params, const ggml_tensor& op,
           void (*compute)(const ggml_tensor&, Executor&, Workspace&)) {
  static Switch state;
  // ggml's tests take its own kernel as their reference.
  if (!state.is_on() || params.use_ref || params.wsize < sizeof(void*)) return false;
  try {
    const TeamMember member{params.ith, params.nth, [&] { ggml_barrier(params.threadpool); },
                            static_cast<void**>(params.wdata)};
    return run_on_team(member, [&](Executor& team) {
      thread_local Workspace workspace;
      compute(op, team, workspace);
      state.count_served();
    });
  } catch (const std::exception& error) {
    state.count_refused(error.what());
    return false;
  }
}

}  // namespace
}  // namespace flashway::ggml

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

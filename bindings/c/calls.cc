// The C interface's calls.
#include "arguments.h"
#include "status.h"

namespace c = flashway::c;
namespace detail = flashway::detail;

const char* flashway_last_error() { return c::last_error.data(); }

const char* flashway_active_target() { return flashway::active_target(); }

flashway_tensor flashway_contiguous(const void* data, int64_t type, int64_t first, int64_t second,
                                    int64_t third, int64_t fourth) {
  flashway_tensor tensor{
      const_cast<void*>(data), type, {first, second, third, fourth}, {0, 0, 0, 1}};
  // Sizes that overflow are refused by the call that gets them.
  for (int axis = 2; axis >= 0; --axis) {
    const int64_t unit = axis == 2 && c::is_block_format(type) ? detail::block_numbers : 1;
    __builtin_mul_overflow(tensor.strides[axis + 1], tensor.shape[axis + 1] / unit,
                           &tensor.strides[axis]);
  }
  return tensor;
}

flashway_status flashway_workspace_create(flashway_workspace** workspace) {
  return c::guarded([&] {
    flashway_workspace*& target = c::not_null("the place for the workspace", workspace);
    target = new flashway_workspace;
  });
}

void flashway_workspace_free(flashway_workspace* workspace) { delete workspace; }

flashway_status flashway_team_run(const flashway_team_member* member,
                                  flashway_status (*lead)(void* context, flashway_team* team),
                                  void* context) {
  // Only an exception tells the other members of a failure, and it must keep the call's message.
  struct Failure {
    flashway_status status;
  };
  flashway_status led = FLASHWAY_OK;
  const flashway_status own = c::guarded([&] {
    const flashway_team_member given = c::read_struct("member", member);
    c::require(given.barrier != nullptr && (lead != nullptr || given.number != 0),
               "barrier, or member 0's lead, is a null pointer");
    const flashway::TeamMember self{c::enum_of<int>("number", given.number),
                                    c::enum_of<int>("members", given.members),
                                    [&] { given.barrier(given.barrier_context); }, given.shared};
    const auto run_lead = [&](flashway::Executor& executor) {
      flashway_team team{executor};
      if (const flashway_status status = lead(context, &team)) throw Failure{status};
    };
    try {
      if (!flashway::run_on_team(self, run_lead)) {
        throw std::runtime_error("flashway: member 0 of the team failed, and has the reason");
      }
    } catch (const Failure& failure) {
      led = failure.status;
    }
  });
  return own != FLASHWAY_OK ? own : led;
}

flashway_status flashway_forward(const flashway_inputs* inputs, const flashway_outputs* outputs,
                                 const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const detail::Call call = c::call_of(c::read(inputs), c::read(outputs), settings);
    detail::run_forward(call, detail::erase_mask(settings.mask(), detail::validate_forward(call)));
  });
}

flashway_status flashway_backward(const flashway_inputs* inputs, const flashway_outputs* outputs,
                                  const flashway_gradients* gradients,
                                  const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const detail::Call call = c::call_of(c::read(inputs), c::read(outputs), settings);
    const detail::GradientCall d = c::gradients_of(c::read(gradients), call);
    detail::run_backward(call, d,
                         detail::erase_mask(settings.mask(), detail::validate_backward(call, d)));
  });
}

flashway_status flashway_weights(const flashway_inputs* inputs, const float* lse,
                                 const flashway_tensor* weights, const flashway_options* options) {
  return c::guarded([&] {
    c::Settings settings(options);
    const detail::Call call = c::logits_of(c::read(inputs), lse, settings);
    const detail::PairTensor result = c::weights_of(weights);
    detail::run_weights(
        call, result, detail::erase_mask(settings.mask(), detail::validate_weights(call, result)));
  });
}

flashway_status flashway_merge(const flashway_outputs* total, const flashway_outputs* part) {
  return c::guarded(
      [&] { detail::run_merge(c::result_of(c::read(total)), c::result_of(c::read(part))); });
}

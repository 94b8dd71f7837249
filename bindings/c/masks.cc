// The C interface's masks.
#include <vector>

#include "arguments.h"
#include "dense_mask.h"
#include "status.h"

namespace fw = flashway;
namespace c = flashway::c;

namespace {

template <class Make>
flashway_status store(flashway_mask** mask, const Make& make) {
  return c::guarded([&] {
    flashway_mask*& target = c::not_null("the place for the mask", mask);
    target = new flashway_mask{make()};
  });
}

template <class T>
fw::PairView<const T> view_of(const flashway_tensor& tensor) {
  return {static_cast<const T*>(tensor.data), c::axes_of<fw::PairAxes>(tensor.shape),
          c::axes_of<fw::PairAxes>(tensor.strides)};
}

}  // namespace

flashway_status flashway_mask_causal(flashway_mask** mask) {
  return store(mask, [] { return fw::Causal{}; });
}

flashway_status flashway_mask_window(int64_t left, int64_t right, flashway_mask** mask) {
  return store(mask, [&] { return fw::Window{left, right}; });
}

flashway_status flashway_mask_chunked(int64_t size, flashway_mask** mask) {
  return store(mask, [&] { return fw::Chunked{size}; });
}

flashway_status flashway_mask_prefix(int64_t length, flashway_ints lengths, flashway_mask** mask) {
  return store(mask, [&] { return fw::Prefix{c::per_row_of("lengths", length, lengths)}; });
}

flashway_status flashway_mask_segments(flashway_ints q, flashway_ints kv, int64_t padding,
                                       flashway_mask** mask) {
  return store(mask, [&] {
    return fw::Segments{c::ints_of("q", q), c::ints_of("kv", kv),
                        c::enum_of<fw::PaddingId>("padding", padding)};
  });
}

flashway_status flashway_mask_dense(const flashway_tensor* visible, int64_t policy,
                                    flashway_mask** mask) {
  return store(mask, [&] {
    const flashway_tensor& tensor = c::not_null("the dense mask", visible);
    c::require(
        tensor.type == FLASHWAY_I8 || tensor.type == FLASHWAY_I32 || tensor.type == FLASHWAY_I64,
        "the dense mask has type ", tensor.type,
        "; expected FLASHWAY_I8, FLASHWAY_I32 or FLASHWAY_I64");
    const int wide_bytes = tensor.type == FLASHWAY_I32 ? 4 : 8;
    return c::dense_mask(tensor.data, tensor.type == FLASHWAY_I8 ? 1 : wide_bytes,
                         c::axes_of<fw::PairAxes>(tensor.shape),
                         c::axes_of<fw::PairAxes>(tensor.strides), policy);
  });
}

flashway_status flashway_mask_block_sparse(const flashway_tensor* lists, int64_t q_block,
                                           int64_t kv_block, flashway_mask** mask) {
  return store(mask, [&] {
    const flashway_tensor& tensor = c::not_null("lists", lists);
    if (tensor.type == FLASHWAY_I32)
      return fw::BlockSparse(view_of<int32_t>(tensor), {q_block, kv_block});
    c::require(tensor.type == FLASHWAY_I64, "the lists have type ", tensor.type,
               "; expected FLASHWAY_I32 or FLASHWAY_I64");
    return fw::BlockSparse(view_of<int64_t>(tensor), {q_block, kv_block});
  });
}

flashway_status flashway_mask_neighborhood(int64_t axes, const int64_t* grid, const int64_t* window,
                                           const int64_t* dilation, flashway_mask** mask) {
  return store(mask, [&] {
    c::require(1 <= axes && axes <= 3, "the grid has ", axes, " axes; expected 1 to 3");
    fw::Neighborhood made;
    std::copy_n(&c::not_null("grid", grid), axes, made.grid.begin());
    std::copy_n(&c::not_null("window", window), axes, made.window.begin());
    if (dilation != nullptr) std::copy_n(dilation, axes, made.dilation.begin());
    c::require(grid[axes - 1] != 0, "the grid's last axis has size 0; expected 1 or more");
    return made;
  });
}

flashway_status flashway_mask_stored(const int64_t* shape, const flashway_inputs* inputs,
                                     const flashway_options* options, flashway_mask** mask) {
  return store(mask, [&] {
    const c::Settings settings(options);
    fw::Lengths lengths;
    if (inputs != nullptr) fw::detail::Access::state(lengths) = c::lengths_of(c::read(inputs));
    const int64_t batch = c::not_null("shape", shape);
    return fw::stored(settings.mask(), {batch, shape[1], shape[2], shape[3]}, lengths,
                      c::positions_of(settings.given));
  });
}

flashway_status flashway_mask_predicate(flashway_predicate visible, void* context,
                                        flashway_mask** mask) {
  return store(mask, [&] {
    c::require(visible != nullptr, "the predicate is a null pointer");
    return fw::Predicate(
        [visible, context](int64_t sequence, int64_t head, int64_t query, int64_t key) {
          return visible(context, sequence, head, query, key) != 0;
        });
  });
}

flashway_status flashway_mask_and(const flashway_mask* a, const flashway_mask* b,
                                  flashway_mask** mask) {
  return store(mask, [&] { return c::mask_of(a) & c::mask_of(b); });
}

flashway_status flashway_mask_or(const flashway_mask* a, const flashway_mask* b,
                                 flashway_mask** mask) {
  return store(mask, [&] { return c::mask_of(a) | c::mask_of(b); });
}

flashway_status flashway_mask_not(const flashway_mask* a, flashway_mask** mask) {
  return store(mask, [&] { return ~c::mask_of(a); });
}

flashway_status flashway_mask_per_head(const flashway_mask* const* masks, int64_t heads,
                                       flashway_mask** mask) {
  return store(mask, [&] {
    c::require(heads == 0 || (heads > 0 && masks != nullptr), "a list of ", heads,
               " masks needs a size from 0 up and a pointer that is not null");
    std::vector<fw::AnyMask> all(fw::detail::to_size(heads));
    std::transform(masks, masks + heads, all.begin(), c::mask_of);
    return fw::PerHead(std::move(all));
  });
}

void flashway_mask_free(flashway_mask* mask) { delete mask; }

// Allocation and addressing. A program of its own, because it replaces operator new.
#include <sys/mman.h>

#include <atomic>
#include <cstdlib>
#include <new>

#include "support/dense.h"

namespace {

std::atomic<long> allocations = 0;
std::atomic<std::size_t> allocated_bytes = 0;
thread_local long allocations_until_failure = -1;

void* allocate(std::size_t size, std::size_t alignment) {
  if (allocations_until_failure-- == 0) throw std::bad_alloc();
  ++allocations;
  allocated_bytes += size;
  void* memory = nullptr;
  if (posix_memalign(&memory, alignment, size) != 0) throw std::bad_alloc();
  return memory;
}

[[gnu::noinline]] void release(void* memory) { std::free(memory); }

}  // namespace

void* operator new(std::size_t size) { return allocate(size, alignof(std::max_align_t)); }
void* operator new(std::size_t size, std::align_val_t to) {
  return allocate(size, static_cast<std::size_t>(to));
}
// A sanitizer would bring its own, which does not match the deletes below.
void* operator new(std::size_t size, const std::nothrow_t& /*tag*/) noexcept {
  return std::malloc(size);
}
void operator delete(void* memory) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*size*/) noexcept { release(memory); }
void operator delete(void* memory, std::align_val_t /*to*/) noexcept { release(memory); }
void operator delete(void* memory, std::size_t /*size*/, std::align_val_t /*to*/) noexcept {
  release(memory);
}

namespace flashway::test {
namespace {

TEST(Memory, ASmallStepWithAWorkspaceAllocatesNothingAfterTheFirst) {
  Dense p({.queries = 1, .keys = 128, .heads = 8, .kv_heads = 8, .dim = 64, .v_dim = 64});
  const std::vector<int> ids(128);
  const AnyMask window = Causal{} & Window::causal(100);
  Workspace workspace;
  const Options options{.positions = Positions::bottom_right(), .workspace = &workspace};
  const auto steps = [&] {
    const long before = allocations;
    forward(p.in, p.result, window, options);
    forward(p.in, p.result, Segments{{ids.data(), 1}, ids}, options);
    return allocations - before;
  };
  EXPECT_GT(steps(), 0);
  EXPECT_EQ(steps(), 0);
}

TEST(Memory, AFailedAllocationThrowsAndLeavesThePoolAndWorkspaceUsable) {
  ThreadPool pool(3);
  std::vector<int> ids(400);
  const AnyMask mask = Causal{} & Segments{ids, ids};
  Dense want({.queries = 400, .keys = 400});
  const std::vector<float> bias = normals(400, 1);
  want.in.bias = bhqk(bias.data(), 1, 1, 1, 400);
  want.run(mask);
  int failures = 0;
  for (long lucky = 0; lucky < 40; ++lucky) {
    Dense p({.queries = 400, .keys = 400});
    std::vector<float> d_bias = poisoned(400);
    p.in.bias = want.in.bias;
    p.d.bias = bhqk(d_bias.data(), 1, 1, 1, 400);
    Workspace workspace;
    const Options options{.executor = &pool, .workspace = &workspace};
    try {
      allocations_until_failure = lucky;
      p.run(mask, options);
      allocations_until_failure = -1;
    } catch (const std::bad_alloc&) {
      ++failures;
      EXPECT_TRUE(same_bits(p.out, want.out) || same_bits(p.out, poisoned(std::ssize(p.out))));
      EXPECT_THAT(p.d_k, testing::Each(testing::IsNan()));
      EXPECT_THAT(d_bias, testing::Each(testing::IsNan()));
      p.run(mask, options);
    }
    EXPECT_TRUE(same_bits(p.out, want.out) && same_bits(p.d_k, want.d_k)) << lucky;
  }
  EXPECT_GE(failures, 8);
}

TEST(Memory, SizesPastTheLimitsAreRefusedWithoutAllocating) {
  float element = 0;
  float other = 0;
  for (const Axes& shape :
       {Axes{1, Index{1} << 31, 1, 1}, Axes{1, 1, 1, 8193}, Axes{Index{1} << 62, 4, 1, 1}}) {
    const View<float> huge(&element, shape, {});
    const std::size_t before = allocated_bytes;
    EXPECT_THROW(forward({huge, huge, huge}, {{&other, shape, {}}}), Error);
    EXPECT_LT(allocated_bytes - before, 4096U);  // The message.
  }
}

TEST(Memory, StridesMayPassFourBillion) {
  constexpr Index stride = (Index{1} << 32) + 64;
  constexpr auto bytes = static_cast<std::size_t>(2 * stride + 4096) * sizeof(float);
  void* const memory =
      mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  ASSERT_NE(memory, MAP_FAILED);
  auto* const floats = static_cast<float*>(memory);
  for (Index row = 0; row < 3; ++row) {
    ASSERT_EQ(mprotect(floats + (row << 32), 4096 * sizeof(float), PROT_READ | PROT_WRITE), 0);
    std::ranges::copy(normals(1000, static_cast<unsigned>(row)), floats + row * stride);
  }
  for (const auto axis : {&Axes::batch, &Axes::seq, &Axes::heads, &Axes::dim}) {
    for (const Index direction : {1, -1}) {
      Dense p(
          {.batch = 3, .queries = 3, .keys = 3, .heads = 3, .kv_heads = 3, .dim = 3, .v_dim = 3});
      Axes strides{27, 9, 3, 1};
      strides.*axis = direction * stride;
      const auto tensor = [&](Index number) {
        return View<float>(floats + (direction < 0 ? 2 * stride : 0) + 100 * number, {3, 3, 3, 3},
                           strides);
      };
      p.in = {tensor(0), tensor(1), tensor(2)};
      p.result.out = tensor(3);
      p.d = {.out = tensor(4), .q = tensor(5), .k = tensor(6), .v = tensor(7)};
      EXPECT_TRUE(p.is_right(Causal{}));
    }
  }
  munmap(memory, bytes);
}

}  // namespace
}  // namespace flashway::test

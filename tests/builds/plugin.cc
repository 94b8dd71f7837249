// A plug-in with a default pool of its own. Returns how many threads ran its jobs.
#include <flashway/executor.h>

#include <latch>

extern "C" [[gnu::visibility("default")]] int work() {
  const int threads = flashway::default_executor().threads();
  std::latch all(threads);
  flashway::default_executor().run(threads, [&](int /*job*/) { all.arrive_and_wait(); });
  return threads;
}

// Turns exceptions into status codes.
#pragma once

#include <array>
#include <cstdio>
#include <new>

#include "flashway/c_api.h"
#include "flashway/error.h"
#include "flashway/paged/config.h"

namespace flashway::c {

/// An array, so that reporting needs no memory and a thread has nothing to destroy.
inline thread_local std::array<char, 512> last_error{};

template <class Work>
flashway_status guarded(const Work& work) noexcept {
  const auto fail = [](flashway_status status, const char* message) {
    std::snprintf(last_error.data(), last_error.size(), "%s", message);
    return status;
  };
  try {
    work();
    return FLASHWAY_OK;
  } catch (const Error& error) {
    return fail(FLASHWAY_INVALID_ARGUMENT, error.what());
  } catch (const CacheFull& error) {
    return fail(FLASHWAY_CACHE_FULL, error.what());
  } catch (const std::bad_alloc&) {
    return fail(FLASHWAY_OUT_OF_MEMORY, "flashway: out of memory");
  } catch (const std::exception& error) {
    return fail(FLASHWAY_FAILED, error.what());
  } catch (...) {
    return fail(FLASHWAY_FAILED, "flashway: a callback threw an exception");
  }
}

}  // namespace flashway::c

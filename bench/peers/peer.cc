#include "peer.h"

#include <cstdio>
#include <exception>

extern "C" {

const char* peer_version() {
  static const std::string text = peer::version();
  return text.c_str();
}

/// Returns null, and up to 256 bytes of `error`, if it fails.
peer::Call* peer_prepare(const peer::Problem* problem, char* error) try {
  return new peer::Call(peer::prepare(*problem));
} catch (const std::exception& failure) {
  std::snprintf(error, 256, "%s", failure.what());
  return nullptr;
}

void peer_run(const peer::Call* call) { (*call)(); }

void peer_release(const peer::Call* call) { delete call; }
}

// Replaces a file so that a reader sees the old one or the new one, and never a part of one.
#pragma once

#include <sys/stat.h>
#include <unistd.h>

#include <array>
#include <csignal>
#include <filesystem>
#include <fstream>
#include <string>

#include "config.h"

namespace llama {

/// While this lives, a signal to stop waits.
class DeferredSignals {
 public:
  DeferredSignals() {
    for (std::size_t i = 0; i < signals.size(); ++i)
      before_[i] = std::signal(signals[i], [](int number) { pending = number; });
  }
  DeferredSignals(const DeferredSignals&) = delete;
  DeferredSignals& operator=(const DeferredSignals&) = delete;

  ~DeferredSignals() {
    for (std::size_t i = 0; i < signals.size(); ++i) std::signal(signals[i], before_[i]);
    const int number = pending;
    pending = 0;
    if (number != 0) std::raise(number);
  }

 private:
  static constexpr std::array signals{SIGHUP, SIGINT, SIGQUIT, SIGTERM, SIGXFSZ};
  static inline volatile std::sig_atomic_t pending = 0;
  std::array<void (*)(int), signals.size()> before_{};
};

inline void require_room_beside(const std::filesystem::path& path) {
  const auto folder = std::filesystem::weakly_canonical(absolute(path)).parent_path();
  require(access(folder.c_str(), W_OK | X_OK) == 0, "cannot write beside ", path.string());
}

/// Calls write(std::ofstream&) on a draft, which then takes the file's place, owner and mode. A new
/// file is for its owner alone. No draft is left, short of SIGKILL.
template <class Write>
void replace_file(const std::filesystem::path& path, const Write& write) {
  const std::filesystem::path target = std::filesystem::weakly_canonical(path);
  const DeferredSignals deferred;
  std::string draft = target.string() + ".XXXXXX";
  const int descriptor = mkstemp(draft.data());
  require(descriptor >= 0, "cannot write beside ", path.string());
  close(descriptor);
  try {
    std::ofstream file(draft, std::ios::binary);
    write(file);
    file.close();
    require(file.good(), "cannot write ", path.string());
    if (struct stat old{}; stat(target.c_str(), &old) == 0) {
      // Only root may give a file away. Another group must not get the old group's rights.
      const bool has_group = chown(draft.c_str(), old.st_uid, old.st_gid) == 0 ||
                             chown(draft.c_str(), geteuid(), old.st_gid) == 0;
      require(chmod(draft.c_str(), old.st_mode & (has_group ? 0777 : 0707)) == 0,
              "cannot keep the mode of ", path.string());
    }
    std::filesystem::rename(draft, target);
  } catch (...) {
    std::filesystem::remove(draft);
    throw;
  }
}

}  // namespace llama

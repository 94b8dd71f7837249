// Loads, calls and unloads a plug-in over and over: plugin_host PATH
#include <dlfcn.h>

#include <chrono>
#include <filesystem>
#include <thread>

int main(int /*argc*/, char** argv) {
  for (int round = 0; round < 50; ++round) {
    void* const plugin = dlopen(argv[1], RTLD_NOW);
    if (plugin == nullptr || reinterpret_cast<int (*)()>(dlsym(plugin, "work"))() != 3) return 1;
    dlclose(plugin);
    if (dlopen(argv[1], RTLD_NOW | RTLD_NOLOAD) != nullptr) return 2;
  }
  // A thread that was joined may take a moment to leave the list.
  for (int tries = 0; tries < 1000; ++tries) {
    if (std::distance(std::filesystem::directory_iterator("/proc/self/task"), {}) == 1) return 0;
    std::this_thread::sleep_for(std::chrono::milliseconds(10));
  }
  return 3;
}

# Carries flashway into a build that passes no flag on to ggml's CMake, such as Ollama's:
#
#   export CMAKE_TOOLCHAIN_FILE=/path/to/flashway/bindings/ggml/toolchain.cmake
#
# It chooses no compiler, so a toolchain file of your own can include it.
set(CMAKE_PROJECT_ggml_INCLUDE "${CMAKE_CURRENT_LIST_DIR}/flashway.cmake")

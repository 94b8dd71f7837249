# One program on any ggml, for the builds of ./run matrix, which also names the way in.
cmake_minimum_required(VERSION 3.21)
project(flashway_in_any_ggml LANGUAGES C CXX)
enable_testing()

set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(GGML_BUILD_NUMBER 0)  # An older ggml expects these from llama.cpp.
set(GGML_BUILD_COMMIT unknown)
add_subdirectory("${GGML_SOURCE}" ggml)

add_executable(one_call ../one_call.cc)
if(GGML_CPU_ALL_VARIANTS)
  # One variant to run and one to probe are enough. The target ggml, which is the loader, would
  # build all of them, so the program takes its sources.
  set(back_ends ggml-cpu-haswell ggml-cpu-skylakex)
  get_target_property(loader ggml SOURCES)
  list(TRANSFORM loader PREPEND "${GGML_SOURCE}/src/")
  target_sources(one_call PRIVATE ${loader})
  target_compile_features(one_call PRIVATE cxx_std_17)
  target_link_libraries(one_call PRIVATE ggml-base ${CMAKE_DL_LIBS})
  add_dependencies(one_call ${back_ends})
else()
  set(back_ends ggml-cpu)
  target_link_libraries(one_call PRIVATE ggml)
  add_executable(beside_amx ../beside_amx.cc)
  target_compile_features(beside_amx PRIVATE cxx_std_17)
  target_link_libraries(beside_amx PRIVATE ggml)
endif()
include(../checks.cmake)

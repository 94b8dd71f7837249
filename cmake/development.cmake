# flashway's own build: the tests, examples and benchmarks.
enable_language(C)
enable_testing()

# Every published figure is for -O2 without -march.
string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
set(CMAKE_CXX_STANDARD 20)
set(CMAKE_CXX_EXTENSIONS OFF)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

include(cmake/test_libraries.cmake)
add_compile_options("$<$<NOT:$<COMPILE_LANGUAGE:CUDA>>:${flashway_warnings}>")
target_compile_options(flashway_kernels PRIVATE ${flashway_warnings})
# Lets the tests run the bf16 matmuls on a CPU without that instruction.
target_compile_definitions(flashway_kernels PUBLIC FLASHWAY_EMULATE_BF16_PRODUCT)
set_target_properties(flashway_kernels PROPERTIES EXPORT_COMPILE_COMMANDS OFF)  # See whole_library.

option(FLASHWAY_TEST_ONE_TARGET "Build the kernels for one instruction set, which on x86 is AVX2" OFF)
if(FLASHWAY_TEST_ONE_TARGET)
  target_compile_options(flashway_kernels PUBLIC -DHWY_COMPILE_ONLY_STATIC
    "$<$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>:-march=haswell;-maes>")
endif()

flashway_find(CLI11 OPTIONAL)
flashway_find(JSON OPTIONAL)

option(FLASHWAY_TEST_PACKAGING "Build the tests of the ways in which other programs build flashway" OFF)
option(FLASHWAY_TEST_MPI "Build the MPI tests, example and benchmark" OFF)
if(FLASHWAY_TEST_MPI)
  find_package(MPI REQUIRED COMPONENTS CXX)
endif()

add_subdirectory(bindings/c)
if(FLASHWAY_CUDA)
  add_subdirectory(bindings/cuda)
endif()
add_subdirectory(examples)
add_subdirectory(tests)
if(benchmark_FOUND)
  add_subdirectory(bench)
endif()

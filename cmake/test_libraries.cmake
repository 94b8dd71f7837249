# The warnings and the libraries of this project's own tests and benchmarks.
option(FLASHWAY_WERROR "Treat warnings in this project's own build as errors" OFF)
set(flashway_warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion
  $<$<BOOL:${FLASHWAY_WERROR}>:-Werror>)

flashway_find(GOOGLETEST)
flashway_find(BENCHMARK OPTIONAL)

# A GoogleTest from conda-forge needs the newer libstdc++ that lies beside it.
get_target_property(gtest_library GTest::gtest LOCATION)
cmake_path(GET gtest_library PARENT_PATH gtest_directory)
if(EXISTS "${gtest_directory}/libstdc++.so")
  link_directories("${gtest_directory}")
endif()

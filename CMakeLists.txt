cmake_minimum_required(VERSION 3.21)
project(flashway VERSION 0.1.0 DESCRIPTION "Flash attention for CPUs" LANGUAGES CXX)

include(CMakePackageConfigHelpers)
include(GNUInstallDirs)

find_package(Threads REQUIRED)
if(NOT TARGET hwy::hwy AND NOT TARGET hwy)
  find_package(hwy 1.2 CONFIG REQUIRED)
endif()
if(NOT TARGET Eigen3::Eigen)
  find_package(Eigen3 CONFIG REQUIRED)
endif()

set(flashway_INCLUDE_DIR "${PROJECT_SOURCE_DIR}/include")
include(include/flashway/compiled/targets.cmake)

option(FLASHWAY_INSTALL "Install the headers and the CMake package" ${PROJECT_IS_TOP_LEVEL})
if(FLASHWAY_INSTALL)
  set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/flashway")
  configure_package_config_file(flashwayConfig.cmake.in flashwayConfig.cmake
    INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR)
  write_basic_package_version_file(flashwayConfigVersion.cmake
    COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
  install(DIRECTORY include/flashway TYPE INCLUDE)
  install(FILES "${PROJECT_BINARY_DIR}/flashwayConfig.cmake"
    "${PROJECT_BINARY_DIR}/flashwayConfigVersion.cmake" DESTINATION "${package_dir}")
  install(FILES LICENSE TYPE DOC)
endif()

if(NOT PROJECT_IS_TOP_LEVEL)
  return()
endif()

set(CPACK_GENERATOR TGZ)
set(CPACK_PACKAGE_FILE_NAME "flashway-${PROJECT_VERSION}")
set(CPACK_SOURCE_IGNORE_FILES "/\\\\.git/" "/\\\\.deps/" "/build/")
include(CPack)

option(BUILD_TESTING "Build the tests, benchmarks and examples" ON)
if(BUILD_TESTING)
  enable_testing()
  if(NOT CMAKE_BUILD_TYPE AND NOT CMAKE_CONFIGURATION_TYPES)
    set(CMAKE_BUILD_TYPE Release)
  endif()
  # Every published figure is for -O2 without -march.
  string(REPLACE "-O3" "-O2" CMAKE_CXX_FLAGS_RELEASE "${CMAKE_CXX_FLAGS_RELEASE}")
  set(CMAKE_CXX_STANDARD 20)
  set(CMAKE_CXX_EXTENSIONS OFF)
  set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")

  option(FLASHWAY_WERROR "Treat warnings in this project's own build as errors" OFF)
  set(flashway_warnings -Wall -Wextra -Wpedantic -Wshadow -Wconversion
    $<$<BOOL:${FLASHWAY_WERROR}>:-Werror>)
  add_compile_options(${flashway_warnings})
  target_compile_options(flashway_compiled PRIVATE ${flashway_warnings})
  # Lets the tests run the bf16 routines on a CPU without that product.
  target_compile_definitions(flashway_compiled PUBLIC FLASHWAY_EMULATE_BF16_PRODUCT)
  set_target_properties(flashway_compiled PROPERTIES EXPORT_COMPILE_COMMANDS ON)

  find_package(GTest CONFIG REQUIRED)
  find_package(benchmark CONFIG)
  find_package(CLI11 CONFIG)
  find_package(nlohmann_json CONFIG)

  # A GoogleTest from conda-forge needs the newer libstdc++ that lies beside it.
  get_target_property(gtest_library GTest::gtest LOCATION)
  cmake_path(GET gtest_library PARENT_PATH gtest_directory)
  if(EXISTS "${gtest_directory}/libstdc++.so")
    link_directories("${gtest_directory}")
  endif()

  option(FLASHWAY_TEST_MPI "Build the MPI tests, example and benchmark" OFF)
  if(FLASHWAY_TEST_MPI)
    find_package(MPI REQUIRED COMPONENTS CXX)
  endif()

  add_subdirectory(examples)
  add_subdirectory(tests)
  if(benchmark_FOUND)
    add_subdirectory(bench)
  endif()
endif()

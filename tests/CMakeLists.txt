include(GoogleTest)

add_library(shared_reference STATIC support/reference.cc)
target_compile_definitions(shared_reference PUBLIC FLASHWAY_COMPILED_REFERENCE)
target_link_libraries(shared_reference PUBLIC flashway::compiled)

add_library(random_problems STATIC support/hostile_bytes.cc support/hostile_call.cc support/random_mask.cc support/random_problem.cc)
target_compile_options(random_problems PRIVATE -O1)
set_target_properties(random_problems PROPERTIES UNITY_BUILD ON)
target_include_directories(random_problems PUBLIC .)
target_link_libraries(random_problems PUBLIC shared_reference)

add_library(test_support STATIC support/dense.cc)
target_link_libraries(test_support PUBLIC random_problems GTest::gmock GTest::gtest)

add_executable(numerics_tests bf16_test.cc block_formats_test.cc delta_rule_test.cc gathering_test.cc gradients_test.cc indexer_test.cc int8_test.cc int16_test.cc
  math_test.cc numbers_test.cc pitfalls_test.cc property_test.cc rounded_decoding_test.cc sharpness_test.cc)
add_executable(unit_tests additive_mask_test.cc checker_test.cc delta_rule_reference_test.cc dropout_test.cc eigen_test.cc layer_test.cc
  masks_test.cc patterns_test.cc reference_test.cc refusals_test.cc serving_test.cc tune_test.cc)
add_executable(threads_tests amx_test.cc guest_test.cc team_test.cc threads_test.cc)
add_executable(cache_tests cache_model_test.cc paged_cache_test.cc saved_cache_test.cc shared_bias_test.cc)
add_executable(c_tests c_api_test.cc c_cache_test.cc c_delta_rule_test.cc c_indexer_test.cc)
target_link_libraries(c_tests PRIVATE flashway::c)
add_executable(memory_tests memory_test.cc)
add_executable(example_tests training_test.cc)
if(nlohmann_json_FOUND)
  target_sources(example_tests PRIVATE llama_test.cc)
  target_link_libraries(example_tests PRIVATE nlohmann_json::nlohmann_json)
endif()
foreach(program numerics_tests unit_tests cache_tests threads_tests c_tests memory_tests example_tests)
  target_link_libraries(${program} PRIVATE test_support GTest::gtest_main)
  target_compile_definitions(${program} PRIVATE FLASHWAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
  # The time goes to the kernels and the reference, so the tests' own code is built for a quick build.
  # clang's -Og is its -O1. From clang 17, -O0 with NDEBUG converts bf16 by a call that libgcc 12 lacks.
  target_compile_options(${program} PRIVATE
    $<IF:$<AND:$<CXX_COMPILER_ID:Clang>,$<VERSION_LESS:$<CXX_COMPILER_VERSION>,17>>,-O0,-Og>)
  set_target_properties(${program} PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  gtest_discover_tests(${program} DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
    PROPERTIES TIMEOUT 900 LABELS ${program})
endforeach()

# This one trains a model in Eigen, whose code g++ 12 also warns of at lower levels.
target_compile_options(example_tests PRIVATE -O2)

if(NOT CMAKE_CROSSCOMPILING)
  add_subdirectory(released)
  add_subdirectory(sources)
endif()
if(FLASHWAY_TEST_PACKAGING)
  add_subdirectory(builds)
endif()

if(FLASHWAY_TEST_MPI)
  add_executable(mpi_tests mpi_test.cc)
  target_link_libraries(mpi_tests PRIVATE test_support flashway::mpi)
  set(launch "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_PREFLAGS} ${MPIEXEC_NUMPROC_FLAG})
  foreach(ranks 1 2 3 4)
    add_test(NAME mpi_on_${ranks}_ranks COMMAND ${launch} ${ranks} $<TARGET_FILE:mpi_tests> --gtest_brief=1)
    list(APPEND mpi_cases mpi_on_${ranks}_ranks)
  endforeach()
  add_test(NAME mpi_example COMMAND ${launch} 3 $<TARGET_FILE:ring>)
  set_tests_properties(${mpi_cases} mpi_example PROPERTIES LABELS mpi TIMEOUT 300 RUN_SERIAL ON)
endif()

# Everywhere they are compiled, so that they cannot rot; with FLASHWAY_FUZZ they are also linked.
option(FLASHWAY_FUZZ "Link the libFuzzer targets, which need clang" OFF)
foreach(subject arguments saved_cache)
  add_library(${subject}_fuzzer OBJECT fuzz/${subject}_fuzzer.cc)
  target_link_libraries(${subject}_fuzzer PUBLIC random_problems)
  if(FLASHWAY_FUZZ)
    add_executable(fuzz_${subject})
    target_link_libraries(fuzz_${subject} PRIVATE ${subject}_fuzzer)
    target_link_options(fuzz_${subject} PRIVATE -fsanitize=fuzzer)
  endif()
endforeach()

if(nlohmann_json_FOUND)
  add_executable(bridge EXCLUDE_FROM_ALL optional/bridge.cc)
  target_link_libraries(bridge PRIVATE flashway::compiled nlohmann_json::nlohmann_json)
endif()

if(FLASHWAY_CUDA)
  add_subdirectory(cuda)
endif()

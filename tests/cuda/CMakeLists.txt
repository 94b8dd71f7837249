find_package(CUDAToolkit REQUIRED)
add_executable(cuda_tests graphs_test.cc interpreter.cc layer_test.cc refusals_test.cc results_test.cc streams_test.cc
  support_test.cc)
target_link_libraries(cuda_tests PRIVATE flashway::cuda test_support GTest::gtest_main nlohmann_json::nlohmann_json CUDA::cudart)
target_include_directories(cuda_tests PRIVATE "${PROJECT_SOURCE_DIR}/bindings/cuda")
target_compile_definitions(cuda_tests PRIVATE FLASHWAY_SOURCE_DIR="${PROJECT_SOURCE_DIR}")
set_target_properties(cuda_tests PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(interpreter.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
gtest_discover_tests(cuda_tests DISCOVERY_MODE PRE_TEST DISCOVERY_TIMEOUT 60 NO_PRETTY_VALUES
  PROPERTIES TIMEOUT 1800 LABELS cuda_tests)

add_library(workload STATIC workload.cc)
target_link_libraries(workload PUBLIC flashway::compiled)

add_executable(bench cliffs.cc contest.cc decode.cc delta_rule.cc indexer.cc paged.cc machine.cc main.cc many_cores.cc
  options.cc patterns.cc scaling.cc suite.cc top_k.cc)
target_include_directories(bench PRIVATE .)
set_target_properties(bench PROPERTIES UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
set_source_files_properties(machine.cc PROPERTIES SKIP_UNITY_BUILD_INCLUSION ON)
target_link_libraries(bench PRIVATE workload naive_attention benchmark::benchmark)
add_test(NAME bench_runs COMMAND bench --benchmark_filter=suite/bert/bf16/forward)
set_tests_properties(bench_runs PROPERTIES PASS_REGULAR_EXPRESSION "of_peak=")

if(CLI11_FOUND AND nlohmann_json_FOUND)
  add_executable(sweep sweep.cc)
  target_link_libraries(sweep PRIVATE workload CLI11::CLI11 nlohmann_json::nlohmann_json)
  add_test(NAME sweep_prints_a_line_to_paste
    COMMAND sweep --length 200 --dim 48 --mask causal --type bf16 --seconds 0.3)
  set_tests_properties(sweep_prints_a_line_to_paste PROPERTIES
    PASS_REGULAR_EXPRESSION "BlockSizes backward_blocks{.q = [0-9]+, .kv = [0-9]+}")
  add_test(NAME sweep_names_a_bad_shape COMMAND sweep --heads 8 --kv-heads 3 --length 16)
  set_tests_properties(sweep_names_a_bad_shape PROPERTIES PASS_REGULAR_EXPRESSION "8 heads and k has 3")
endif()

if(FLASHWAY_TEST_MPI)
  add_executable(ring_bench ring.cc)
  target_link_libraries(ring_bench PRIVATE workload flashway::mpi)
endif()
# For --avx2 in ./run peers and ./run models, on x86-64 Linux.
if(CMAKE_SYSTEM_NAME STREQUAL Linux AND CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_library(only_avx2 MODULE only_avx2.cc)
endif()
add_subdirectory(peers)
if(FLASHWAY_CUDA)
  add_library(gpu_peer MODULE cuda/gpu_peer.cc)
  target_link_libraries(gpu_peer PRIVATE flashway::cuda)
endif()

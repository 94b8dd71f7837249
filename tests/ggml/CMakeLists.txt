# llama.cpp's ggml with flashway in it, as a user builds it, and the programs that test and time that.
cmake_minimum_required(VERSION 3.21)
project(flashway_in_ggml LANGUAGES C CXX)
enable_testing()

set(LLAMA_SOURCE "" CACHE PATH "A checkout of llama.cpp")
cmake_path(SET flashway NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY "${PROJECT_BINARY_DIR}/bin")
set(CMAKE_PROJECT_ggml_INCLUDE "${flashway}/bindings/ggml/flashway.cmake")
option(BUILD_SHARED_LIBS "" OFF)
add_subdirectory("${LLAMA_SOURCE}/ggml" ggml)
include_directories(SYSTEM "${LLAMA_SOURCE}/ggml/include")
find_package(Threads REQUIRED)
add_subdirectory("${LLAMA_SOURCE}" llama EXCLUDE_FROM_ALL)

set(CMAKE_CXX_STANDARD 20)
include("${flashway}/cmake/dependencies.cmake")
include("${flashway}/cmake/test_libraries.cmake")

add_executable(test-backend-ops "${LLAMA_SOURCE}/tests/test-backend-ops.cpp")
target_link_libraries(test-backend-ops PRIVATE ggml Threads::Threads)
set_target_properties(test-backend-ops PROPERTIES CXX_STANDARD 17)
target_compile_options(test-backend-ops PRIVATE -O1)

add_compile_options(${flashway_warnings})
if(TARGET flashway-ggml-cpu)
  set(back_ends ggml-cpu)
  target_compile_options(flashway-ggml-cpu PRIVATE ${flashway_warnings})
endif()

add_executable(one_call one_call.cc)
target_link_libraries(one_call PRIVATE ggml)
add_executable(binding_test binding_test.cc indexer_test.cc)
target_link_libraries(binding_test PRIVATE ggml GTest::gtest_main)
if(benchmark_FOUND)
  add_executable(layer_bench "${flashway}/bench/ggml/layer.cc")
  target_link_libraries(layer_bench PRIVATE ggml benchmark::benchmark)
  add_executable(sparse_layer_bench EXCLUDE_FROM_ALL "${flashway}/bench/ggml/sparse_layer.cc")
  target_link_libraries(sparse_layer_bench PRIVATE ggml benchmark::benchmark)
  add_executable(sparse_model_bench EXCLUDE_FROM_ALL "${flashway}/bench/ggml/sparse_model.cc")
  target_include_directories(sparse_model_bench SYSTEM PRIVATE "${LLAMA_SOURCE}/include")
  target_link_libraries(sparse_model_bench PRIVATE llama benchmark::benchmark)
endif()

include(checks.cmake)
check_output(binding_test count "served [1-9][0-9]+ calls, and left 1 " $<TARGET_FILE:binding_test>
  --gtest_filter=Ggml.*)
check_output(indexer_test count "served 40 calls, and left 1 .* 24 of those served were LIGHTNING_INDEXER"
  $<TARGET_FILE:binding_test> --gtest_filter=GgmlIndexer.*)
check_output(exact_rounds_no_call exact,count "served 5 calls, and left 0" $<TARGET_FILE:binding_test>
  --gtest_filter=GgmlWhenExact.*)
check_output(says_once_that_it_is_on "" "^flashway: on[^\n]*\n$" $<TARGET_FILE:one_call>)
check_output(counts_when_off 0,count "^flashway: served 0 calls, and left 2 to ggml\n$" $<TARGET_FILE:one_call>)
check_output(turns_off 0 "^$" $<TARGET_FILE:one_call>)
check_output(names_a_bad_setting off "FLASHWAY_GGML is .off.. expected" $<TARGET_FILE:one_call>)
check_output(names_a_bad_list exact,cuont "FLASHWAY_GGML is .exact,cuont.. expected" $<TARGET_FILE:one_call>)
check_output(refuses_exact_when_off 0,exact "FLASHWAY_GGML is .0,exact.. expected" $<TARGET_FILE:one_call>)
check_output(counts_what_it_refuses count "no kernel for the type q4_K.*served 0 calls, and left 1 "
  $<TARGET_FILE:binding_test> --gtest_filter=*Refus*)
# Every cache type, option and kind of mask, on the short cases. All of them must reach flashway.
check_output(sample_of_backend_ops count "served [1-9][0-9][0-9]+ calls, and left 0"
  $<TARGET_FILE:test-backend-ops> -b CPU -o FLASH_ATTN_EXT
  -p "hsk=(64|576),.*,kv=113,nb=(1|75),|hsk=80,.*nb=3,.*mask_heads=2|mask_ne23|hs=64,.*nb=[138],")
# Both kinds of gate, grouped heads, strides and the states of earlier tokens, up to 299 tokens.
check_output(delta_rule_of_backend_ops count "served [1-9][0-9]+ calls, and left 0"
  $<TARGET_FILE:test-backend-ops> -b CPU -o GATED_DELTA_NET,GATED_DELTA_NET_CACHE_FUSION
  -p "n_seq_tokens=[12]?[0-9]?[0-9],")
# Every type of key, shared masks, tiles that are not full, and top-k of rows below 10,000.
check_output(indexer_of_backend_ops count
  "left 0 .* [1-9][0-9]+ of those served were TOP_K.* [1-9][0-9][0-9] of those served were LIGHTNING"
  $<TARGET_FILE:test-backend-ops> -b CPU -o LIGHTNING_INDEXER,TOP_K
  -p "nb=(1|32),|ne=.[0-9]?[0-9]?[0-9]?[0-9],")

foreach(check installed unknown_ggml)
  add_test(NAME ${check} COMMAND "${CMAKE_COMMAND}" "-DBUILD=${PROJECT_BINARY_DIR}"
    "-DWAY_IN=${CMAKE_PROJECT_ggml_INCLUDE}" -P "${PROJECT_SOURCE_DIR}/${check}.cmake")
endforeach()

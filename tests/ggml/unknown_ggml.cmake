# What a ggml with another interface is told while it is configured.
function(expect_message header dispatcher pattern)
  set(work "${BUILD}/unknown_ggml")
  file(REMOVE_RECURSE "${work}")
  file(WRITE "${work}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.21)\nproject(ggml NONE)\n"
    "add_subdirectory(src)\n")
  file(WRITE "${work}/src/CMakeLists.txt" "")
  file(WRITE "${work}/include/ggml.h" "${header}\n")
  if(dispatcher)
    file(WRITE "${work}/src/ggml-cpu/ggml-cpu.c" "${dispatcher}\n")
  endif()
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${work}" -B "${work}/build" ${flag}
    OUTPUT_VARIABLE text ERROR_VARIABLE text)
  string(REGEX REPLACE "[ \n]+" " " text "${text}")
  if(NOT text MATCHES "${pattern}")
    message(FATAL_ERROR "Expected ${pattern}, but got: ${text}")
  endif()
endfunction()

set(flag "-DCMAKE_PROJECT_ggml_INCLUDE=${WAY_IN}")
set(refusal "CMake Error.*does not know this ggml.*")
set(calls "ggml_compute_forward_flash_attn_ext(params, tensor) ggml_compute_forward_gated_delta_net(params, tensor)")
expect_message("" "ggml_cpu_attention(params, tensor)" "${refusal}does not call.*update flashway")
expect_message("" "" "${refusal}a fork with kernels of its own")
expect_message("" "ggml_compute_forward_flash_attn_ext(params, tensor->src[0], tensor)"
  "${refusal}before August 2025. Update the program")
expect_message("ggml_flash_attn_ext_set_window(" "${calls}" "${refusal}ggml_flash_attn_ext_set_window")

set(delta_rule "ggml_gated_delta_net(ctx, q, k, v, g, beta, state")
expect_message("${delta_rule})" "${calls}" "leaves the gated delta rule")
expect_message("${delta_rule}, int64_t K) ggml_gated_delta_net_set_bcast(" "${calls}" "leaves the gated delta rule")

string(APPEND calls " ggml_compute_forward_lightning_indexer(params, tensor) ggml_compute_forward_top_k(params, tensor)")
set(indexer "ggml_lightning_indexer(ctx, q, k, weights, mask")
expect_message("${indexer}, float scale)" "${calls}" "leaves the lightning indexer")
expect_message("${indexer}) ggml_lightning_indexer_set_prec(" "${calls}" "leaves the lightning indexer")
expect_message("${indexer}) ggml_top_k(ctx, a, int k, bool sorted)" "${calls}" "leaves top-k")

# With no flag, the toolchain file in the environment brings flashway in.
unset(flag)
cmake_path(REPLACE_FILENAME WAY_IN toolchain.cmake OUTPUT_VARIABLE toolchain)
set(ENV{CMAKE_TOOLCHAIN_FILE} "${toolchain}")
expect_message("" "" "${refusal}")

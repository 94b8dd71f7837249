# A ggml with another interface is refused while it is configured, and the message says what differs.
function(expect_refusal header dispatcher words)
  set(work "${BUILD}/unknown_ggml")
  file(REMOVE_RECURSE "${work}")
  file(WRITE "${work}/CMakeLists.txt" "cmake_minimum_required(VERSION 3.21)\nproject(ggml NONE)\n")
  file(WRITE "${work}/include/ggml.h" "${header}\n")
  file(WRITE "${work}/src/ggml-cpu/ggml-cpu.c" "${dispatcher}\n")
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${work}" -B "${work}/build"
    "-DCMAKE_PROJECT_ggml_INCLUDE=${WAY_IN}" ERROR_VARIABLE errors RESULT_VARIABLE status)
  string(REGEX REPLACE "[ \n]+" " " errors "${errors}")
  if(status EQUAL 0 OR NOT errors MATCHES "does not know this ggml.*${words}")
    message(FATAL_ERROR "Expected a refusal that names ${words}, but got: ${errors}")
  endif()
endfunction()

expect_refusal("" "ggml_cpu_attention(params, tensor)" "does not call")
expect_refusal("ggml_flash_attn_ext_set_window(" "ggml_compute_forward_flash_attn_ext(params, tensor)"
  ggml_flash_attn_ext_set_window)

# Gives the flash attention, the gated delta rule and the lightning indexer of ggml's CPU back ends to
# flashway. docs/ggml.md is the manual.
#
#   cmake -B build -DCMAKE_PROJECT_ggml_INCLUDE=/path/to/flashway/bindings/ggml/flashway.cmake
#
# ggml's dispatcher is compiled with its call of its own kernel renamed to ours, which calls that
# kernel for whatever it refuses.

function(flashway_refuse_ggml)
  message(FATAL_ERROR "flashway does not know this ggml: " ${ARGN} ". Or build without "
    "CMAKE_PROJECT_ggml_INCLUDE.")
endfunction()

# ggml's interface changes without its version number, so this reads its source.
function(flashway_check_ggml dispatcher)
  set(header "${ggml_SOURCE_DIR}/include/ggml.h")
  set(if_newer "If it is newer than flashway and no fork, update flashway")
  foreach(file "${dispatcher}" "${header}")
    if(NOT EXISTS "${file}")
      flashway_refuse_ggml("it has no ${file}, so it is a fork with kernels of its own, as "
        "ik_llama.cpp is, or dates from before 2025. Use a program on ggml-org's ggml of "
        "August 2025 or later")
    endif()
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${file}")
  endforeach()
  file(STRINGS "${dispatcher}" calls REGEX "ggml_compute_forward_flash_attn_ext\\(")
  if(calls MATCHES "\\(params, tensor->src")
    flashway_refuse_ggml("it calls its kernel as ggml did before August 2025. Update the program")
  elseif(NOT calls MATCHES "\\(params, tensor\\)")
    flashway_refuse_ggml("${dispatcher} does not call ggml_compute_forward_flash_attn_ext(params, tensor). "
      "${if_newer}")
  endif()
  file(READ "${header}" text)
  string(REGEX MATCHALL "ggml_flash_attn_ext_[a-z0-9_]+" functions "${text}")
  list(FILTER functions EXCLUDE REGEX "_ext_(rows|add_sinks|get_prec|set_prec|set_n_kv_max)$")
  if(functions)
    list(GET functions 0 function)
    flashway_refuse_ggml("its flash attention has ${function}, which may change what a call means. "
      "${if_newer}")
  endif()
endfunction()

# Many programs have no use for these operations, so one that flashway does not know stays ggml's own.
# If ggml_${name} has these arguments, and no function matches `setters`, this appends to the
# caller's lists `operations`, `renames` and `switches`.
function(flashway_add_operation dispatcher title switch name arguments setters)
  file(STRINGS "${dispatcher}" calls REGEX "ggml_compute_forward_${name}\\(params, tensor\\)")
  file(READ "${ggml_SOURCE_DIR}/include/ggml.h" text)
  string(REGEX REPLACE "//[^\n]*" "" text "${text}")
  string(REGEX REPLACE "[ \t\r\n]+|struct ggml_(tensor|context) +\\*" "" text "${text}")
  if(calls AND text MATCHES "ggml_${name}\\(${arguments}\\)" AND NOT text MATCHES "ggml_${name}_${setters}")
    set(operations ${operations} "${title}" PARENT_SCOPE)
    set(renames ${renames} ggml_compute_forward_${name}=flashway_compute_forward_${name} PARENT_SCOPE)
    set(switches ${switches} FLASHWAY_GGML_${switch} PARENT_SCOPE)
  elseif(text MATCHES "ggml_${name}")
    message(STATUS "flashway: leaves ${title} to ggml, whose form of it is another")
  endif()
endfunction()

# flashway's objects go into the back end's own library. They are built for its instruction set
# alone, and so take only Highway's headers: ggml installs and exports nothing new.
function(flashway_join_back_end back_end)
  set(objects flashway-${back_end})
  add_library(${objects} OBJECT "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/hook.cc")
  set_target_properties(${objects} PROPERTIES CXX_STANDARD 20 POSITION_INDEPENDENT_CODE ON
    CXX_VISIBILITY_PRESET hidden EXCLUDE_FROM_ALL ON
    CXX_SCAN_FOR_MODULES OFF)  # C++20 would turn on a scan whose tool clang may lack.
  target_include_directories(${objects} SYSTEM PRIVATE
    $<TARGET_PROPERTY:${back_end},INCLUDE_DIRECTORIES> "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../include"
    $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(${objects} PRIVATE $<TARGET_PROPERTY:${back_end},COMPILE_DEFINITIONS>
    HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES FLASHWAY_NO_STATIC_INITIALIZER NDEBUG)
  # The last three override a Debug or -ffast-math build.
  target_compile_options(${objects} PRIVATE $<TARGET_PROPERTY:${back_end},COMPILE_OPTIONS>
    -O2 -fno-fast-math -ffp-contract=fast)
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(${objects} PRIVATE -Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
  endif()
  target_sources(${back_end} PRIVATE $<TARGET_OBJECTS:${objects}>)
endfunction()

function(flashway_join_ggml)
  if(CMAKE_VERSION VERSION_LESS 3.21 OR MSVC)
    message(FATAL_ERROR "flashway needs CMake 3.21 or later, and g++ or clang with its usual driver.")
  endif()
  set(dispatcher "${ggml_SOURCE_DIR}/src/ggml-cpu/ggml-cpu.c")
  flashway_check_ggml("${dispatcher}")
  set(operations "flash attention")
  set(renames ggml_compute_forward_flash_attn_ext=flashway_compute_forward_flash_attn_ext)
  set(switches "")
  flashway_add_operation("${dispatcher}" "the gated delta rule" DELTA_RULE gated_delta_net
    "ctx,q,k,v,g,beta,state,int64_tK" "")
  flashway_add_operation("${dispatcher}" "the lightning indexer" INDEXER lightning_indexer
    "ctx,q,k,weights,mask" "")
  if("the lightning indexer" IN_LIST operations)
    flashway_add_operation("${dispatcher}" "top-k" TOP_K top_k "ctx,a,intk" "(set|add)")
  endif()
  get_directory_property(back_ends DIRECTORY "${ggml_SOURCE_DIR}/src" BUILDSYSTEM_TARGETS)
  list(FILTER back_ends INCLUDE REGEX "^ggml-cpu(-|$)")
  list(FILTER back_ends EXCLUDE REGEX "-feats$")
  if(NOT back_ends)
    message(FATAL_ERROR "flashway joins ggml's CPU back end, but this build has none (GGML_CPU).")
  endif()

  if(NOT TARGET hwy::hwy)
    include("${CMAKE_CURRENT_FUNCTION_LIST_DIR}/../../cmake/dependencies.cmake")
    flashway_find(HIGHWAY)
  endif()
  set_property(SOURCE "${dispatcher}" DIRECTORY "${ggml_SOURCE_DIR}/src" APPEND PROPERTY
    COMPILE_DEFINITIONS ${renames} ggml_critical_section_start=flashway_critical_section_start)
  foreach(back_end IN LISTS back_ends)
    flashway_join_back_end(${back_end})
    target_compile_definitions(flashway-${back_end} PRIVATE ${switches})
  endforeach()
  list(JOIN operations ", " operations)
  list(JOIN back_ends ", " names)
  message(STATUS "flashway: serves ${operations} in ${names}")
endfunction()

# ggml has not made its targets yet.
cmake_language(DEFER CALL flashway_join_ggml)

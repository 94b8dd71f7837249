# Fails if an include in INCLUDE_DIR points up, or a header outside detail/os asks the system.

# From the bottom. A file is in the first layer that matches it, and may include its own and lower ones.
set(layers
  "^(error|index|element|block_formats|c_api)\\.h"
  "^detail/(os/|(format|convert|helper_threads|buffer)\\.h)"
  "^(arguments|blocks|dropout|executor|lengths|score_function|span|team|view|workspace|mask/concept)\\.h"
  "^detail/"
  "^cpu/simd/"
  "^cpu/schedule/"
  "^cpu/kv/"
  "^cpu/tile/"
  "^cpu/(forward|backward)/"
  "^cpu/matmul/"
  "^cpu/"
  "^mask/detail/"
  "^mask/"
  "^attention\\.h"
  "^(delta_rule|indexer)"
  "^[a-z]+/"
  ".")

function(layer_of path result)
  set(number 0)
  foreach(layer IN LISTS layers)
    if(path MATCHES "${layer}")
      set(${result} ${number} PARENT_SCOPE)
      return()
    endif()
    math(EXPR number "${number} + 1")
  endforeach()
endfunction()

file(GLOB_RECURSE files RELATIVE "${INCLUDE_DIR}/flashway" "${INCLUDE_DIR}/flashway/*.h")
if(NOT files)
  message(FATAL_ERROR "${INCLUDE_DIR} has no headers")
endif()
foreach(file IN LISTS files)
  layer_of("${file}" own)
  file(STRINGS "${INCLUDE_DIR}/flashway/${file}" lines REGEX "^#include")
  foreach(line IN LISTS lines)
    if(line MATCHES "flashway/([^\">]+)")
      set(included "${CMAKE_MATCH_1}")
      layer_of("${included}" other)
      if(other GREATER own)
        message(SEND_ERROR "${file} includes ${included}, which is above it")
      elseif(included MATCHES "^cpu/" AND NOT file MATCHES "^(cpu/|attention\\.h|delta_rule|indexer|paged_cache\\.h)")
        message(SEND_ERROR "${file} includes ${included}, but only the calls may know the CPU engine")
      elseif(file MATCHES "^(delta_rule|indexer)" AND included MATCHES "^cpu/(matmul|kv|[a-z]+\\.h|simd/(softmax|logits|kernels)-)")
        message(SEND_ERROR "${file} includes ${included}, but it needs no kernel of attention")
      endif()
    elseif(line MATCHES "\\.h>" AND NOT line MATCHES "<(hwy/|arm_neon\\.h|mpi\\.h|std(def|int)\\.h)"
        AND NOT file MATCHES "^detail/os/")
      message(SEND_ERROR "${file} has ${line}, which belongs in detail/os")
    endif()
  endforeach()
endforeach()

# The checks that hold for every build of ggml, given the target one_call and the list back_ends.

# check_output(NAME SETTING PATTERN COMMAND...): with this FLASHWAY_GGML, it succeeds and prints that.
function(check_output name setting pattern)
  set(command ${CMAKE_CROSSCOMPILING_EMULATOR} ${ARGN})
  add_test(NAME ${name} COMMAND "${CMAKE_COMMAND}" -E env "FLASHWAY_GGML=${setting}" "${CMAKE_COMMAND}"
    "-DPATTERN=${pattern}" "-DCOMMAND=${command}" -P "${CMAKE_CURRENT_FUNCTION_LIST_DIR}/prints.cmake")
endfunction()

# ggml may log the variant that it loads, but a variant that it only probes prints nothing.
set(start "^(load_backend[^\n]*\n)?")
check_output(counts_its_calls count
  "${start}flashway: on[^\n]*\nflashway: served 2 calls, and left 0 to ggml\n$" $<TARGET_FILE:one_call>)
check_output(counts_when_no_call_comes count
  "${start}flashway: served 0 calls, and left 0 to ggml\n[^\n]*turned off[^\n]*\n$" $<TARGET_FILE:one_call> idle)

foreach(back_end IN LISTS back_ends)
  add_test(NAME ${back_end}_runs_nothing_at_load COMMAND "${CMAKE_COMMAND}" "-DREADELF=${CMAKE_READELF}"
    "-DOBJECT=$<TARGET_OBJECTS:flashway-${back_end}>" -P "${CMAKE_CURRENT_LIST_DIR}/nothing_at_load.cmake")
endforeach()

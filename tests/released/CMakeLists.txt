# Programs that follow the docs of a release. Edit one only for an upgrade step in CHANGELOG.md.
function(add_released_program source library)
  cmake_path(GET source STEM program)
  add_executable(released_${program} ${source})
  target_link_libraries(released_${program} PRIVATE ${library})
  target_compile_options(released_${program} PRIVATE -O0 -Wno-conversion -Wno-sign-conversion -Wno-shadow)
  set_target_properties(released_${program} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME released_${program} COMMAND ${ARGN} $<TARGET_FILE:released_${program}>)
endfunction()

foreach(program core kv_cache options paged_cache patterns serving tools)
  add_released_program(${program}.cc shared_reference)
endforeach()
add_released_program(in_c.c flashway::c)
if(FLASHWAY_TEST_MPI)
  add_released_program(in_a_ring.cc "flashway::compiled;flashway::mpi"
    "${MPIEXEC_EXECUTABLE}" ${MPIEXEC_PREFLAGS} ${MPIEXEC_NUMPROC_FLAG} 2)
  set_tests_properties(released_in_a_ring PROPERTIES LABELS mpi TIMEOUT 300 RUN_SERIAL ON)
endif()

# Defines flashway's targets over the headers in flashway_INCLUDE_DIR, in a checkout and in an
# installed package alike. flashway::compiled is built by the project that links it, so it always
# matches that project's compiler, Highway and Eigen.

# Eigen 3.4 and 5 each turn down a request for the other's version, so find_package cannot ask.
if(Eigen3_VERSION AND Eigen3_VERSION VERSION_LESS 3.4)
  message(FATAL_ERROR "flashway needs Eigen 3.4 or later, but ${Eigen3_DIR} has ${Eigen3_VERSION}.")
endif()

# To another project the public names are imported targets, so that a library that links them can
# export itself. In flashway's own build that would silence the warnings in these headers.
function(flashway_publish name target)
  if(flashway_IS_TOP_LEVEL)
    add_library(${name} ALIAS ${target})
  else()
    add_library(${name} INTERFACE IMPORTED GLOBAL)
    target_link_libraries(${name} INTERFACE ${target})
  endif()
endfunction()

add_library(flashway INTERFACE)
flashway_publish(flashway::flashway flashway)
target_include_directories(flashway INTERFACE "${flashway_INCLUDE_DIR}")
target_compile_features(flashway INTERFACE cxx_std_20)
target_link_libraries(flashway INTERFACE
  $<IF:$<TARGET_EXISTS:hwy::hwy>,hwy::hwy,hwy> Eigen3::Eigen Threads::Threads)

# g++ on Windows does not align the stack for the wide vectors that it keeps there.
if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
  target_compile_options(flashway INTERFACE -Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
endif()

add_library(flashway_compiled STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/compiled.cc")
flashway_publish(flashway::compiled flashway_compiled)
target_link_libraries(flashway_compiled PUBLIC flashway)
target_compile_definitions(flashway_compiled PUBLIC FLASHWAY_COMPILED)
# These come after the project's own flags, and so override a Debug or -ffast-math build.
target_compile_options(flashway_compiled PRIVATE -O2 -fno-fast-math -ffp-contract=fast)
set_target_properties(flashway_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)

find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_library(flashway_mpi INTERFACE)
  flashway_publish(flashway::mpi flashway_mpi)
  target_link_libraries(flashway_mpi INTERFACE flashway MPI::MPI_CXX)
endif()

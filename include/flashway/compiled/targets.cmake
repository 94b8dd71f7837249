# Defines flashway's targets over the headers in flashway_INCLUDE_DIR, in a checkout and in an
# installed package alike. flashway::compiled is built by the project that links it, so it always
# matches that project's compiler, Highway and Eigen.

add_library(flashway INTERFACE)
add_library(flashway::flashway ALIAS flashway)
target_include_directories(flashway INTERFACE "${flashway_INCLUDE_DIR}")
target_compile_features(flashway INTERFACE cxx_std_20)
target_link_libraries(flashway INTERFACE
  $<IF:$<TARGET_EXISTS:hwy::hwy>,hwy::hwy,hwy> Eigen3::Eigen Threads::Threads)

add_library(flashway_compiled STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/compiled.cc")
add_library(flashway::compiled ALIAS flashway_compiled)
target_link_libraries(flashway_compiled PUBLIC flashway)
target_compile_definitions(flashway_compiled PUBLIC FLASHWAY_COMPILED)
# These come after the project's own flags, and so override a Debug or -ffast-math build.
target_compile_options(flashway_compiled PRIVATE -O2 -fno-fast-math -ffp-contract=fast)
set_target_properties(flashway_compiled PROPERTIES POSITION_INDEPENDENT_CODE ON)

find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND)
  add_library(flashway_mpi INTERFACE)
  add_library(flashway::mpi ALIAS flashway_mpi)
  target_link_libraries(flashway_mpi INTERFACE flashway MPI::MPI_CXX)
endif()

# Defines flashway's targets over the headers in flashway_INCLUDE_DIR, in a checkout and in an
# installed package alike. The kernels are built by the project that links them, so they always
# match that project's compiler and Highway.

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

# A project may look for the package again, with other components.
if(NOT TARGET flashway_kernels)
  # The headers, which need Eigen only for eigen.h, layer.h and reference.h.
  add_library(flashway_headers INTERFACE)
  target_include_directories(flashway_headers INTERFACE "${flashway_INCLUDE_DIR}")
  target_compile_features(flashway_headers INTERFACE cxx_std_20)
  target_link_libraries(flashway_headers INTERFACE $<IF:$<TARGET_EXISTS:hwy::hwy>,hwy::hwy,hwy> Threads::Threads)

  # g++ on Windows does not align the stack for the wide vectors that it keeps there.
  if(MINGW AND CMAKE_CXX_COMPILER_ID STREQUAL "GNU")
    target_compile_options(flashway_headers INTERFACE -Wa,-muse-unaligned-vector-move -Wa,-mbig-obj)
  endif()

  add_library(flashway_kernels STATIC EXCLUDE_FROM_ALL "${CMAKE_CURRENT_LIST_DIR}/compiled.cc"
    "${CMAKE_CURRENT_LIST_DIR}/delta_rule.cc" "${CMAKE_CURRENT_LIST_DIR}/indexer.cc")
  flashway_publish(flashway::kernels flashway_kernels)
  target_link_libraries(flashway_kernels PUBLIC flashway_headers)
  target_compile_definitions(flashway_kernels PUBLIC FLASHWAY_COMPILED)
  # These come after the project's own flags, and so override a Debug or -ffast-math build.
  target_compile_options(flashway_kernels PRIVATE -O2 -fno-fast-math -ffp-contract=fast)
  set_target_properties(flashway_kernels PROPERTIES POSITION_INDEPENDENT_CODE ON
    CXX_SCAN_FOR_MODULES OFF)  # C++20 would turn on a scan whose tool clang may lack.
endif()

if(TARGET Eigen3::Eigen AND NOT TARGET flashway)
  add_library(flashway INTERFACE)
  flashway_publish(flashway::flashway flashway)
  target_link_libraries(flashway INTERFACE flashway_headers Eigen3::Eigen)

  add_library(flashway_compiled INTERFACE)
  flashway_publish(flashway::compiled flashway_compiled)
  target_link_libraries(flashway_compiled INTERFACE flashway_kernels Eigen3::Eigen)
endif()

find_package(MPI QUIET COMPONENTS CXX)
if(MPI_CXX_FOUND AND NOT TARGET flashway_mpi)
  add_library(flashway_mpi INTERFACE)
  flashway_publish(flashway::mpi flashway_mpi)
  target_link_libraries(flashway_mpi INTERFACE flashway_headers $<TARGET_NAME_IF_EXISTS:Eigen3::Eigen> MPI::MPI_CXX)
endif()

# The quick start is header-only, as a new user builds it. The rest share one build of the kernels.
add_executable(quick_start quick_start.cc)
target_link_libraries(quick_start PRIVATE flashway::flashway)
add_test(NAME example_quick_start COMMAND quick_start)
set_tests_properties(example_quick_start PROPERTIES
  PASS_REGULAR_EXPRESSION "out - v = 0, \\|dQ\\| = [1-9]")

# No test runs `train` or `generate`, which are slow to compile. ./run test-packaging builds the
# first, and ./run matrix warnings the second.
add_executable(train EXCLUDE_FROM_ALL train/main.cc)
target_link_libraries(train PRIVATE flashway::compiled)

# Eigen picks its instructions when it is compiled, so what runs on it is built for this CPU.
function(build_for_this_cpu target)
  if(NOT CMAKE_CROSSCOMPILING)
    # GCC takes the undefined vectors in its own AVX-512 intrinsics for uninitialized ones.
    target_compile_options(${target} PRIVATE -march=native
      "$<$<CXX_COMPILER_ID:GNU>:-Wno-maybe-uninitialized;-Wno-uninitialized>")
  endif()
endfunction()

add_library(naive_attention SHARED naive_attention.cc)
target_link_libraries(naive_attention PRIVATE Eigen3::Eigen)
set_target_properties(naive_attention PROPERTIES CXX_VISIBILITY_PRESET hidden)
build_for_this_cpu(naive_attention)

foreach(example flash_by_hand tree_mask versus_naive)
  add_executable(${example} ${example}.cc)
  target_link_libraries(${example} PRIVATE shared_reference)
  add_test(NAME example_${example} COMMAND ${example})
endforeach()
target_link_libraries(versus_naive PRIVATE naive_attention)

function(add_guide_example name expected)
  add_executable(guide_${name} guide/${name}.cc)
  target_link_libraries(guide_${name} PRIVATE shared_reference)
  add_test(NAME guide_${name} COMMAND guide_${name})
  set_tests_properties(guide_${name} PROPERTIES PASS_REGULAR_EXPRESSION "${expected}")
endfunction()
add_guide_example(fit "^loss 1\\..*loss (0\\.00|[0-9.]+e-)")
add_guide_example(tune "^q 0, kv 0: [^ ]+ s\nq [1-9]")
add_guide_example(check "^ok .*WRONG ")

add_executable(delta_rule delta_rule.cc)
target_link_libraries(delta_rule PRIVATE flashway::compiled)
add_test(NAME example_delta_rule COMMAND delta_rule)
set_tests_properties(example_delta_rule PROPERTIES PASS_REGULAR_EXPRESSION "= 9.5, dV = 1 2\n")

add_executable(sparse sparse.cc)
target_link_libraries(sparse PRIVATE flashway::compiled)
add_test(NAME example_sparse COMMAND sparse)
set_tests_properties(example_sparse PROPERTIES PASS_REGULAR_EXPRESSION "keys 100 600 900, mean 533.33")

add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE flashway::c)
set_target_properties(from_c PROPERTIES C_STANDARD 99 C_EXTENSIONS OFF)
add_test(NAME example_from_c COMMAND from_c)
set_tests_properties(example_from_c PROPERTIES PASS_REGULAR_EXPRESSION "out 1 1.5 3 3.5, dV 1.5 0.5 1.5 0.5")

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  add_executable(openmp openmp.cc)
  target_link_libraries(openmp PRIVATE flashway::compiled OpenMP::OpenMP_CXX)
  # The compiler's libgomp or conda-forge's will do, so CMake need not warn that it cannot choose.
  set_target_properties(openmp PROPERTIES BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$<TARGET_FILE_DIR:hwy::hwy>;${gtest_directory}")
  add_test(NAME example_openmp COMMAND openmp)
endif()

if(CLI11_FOUND AND nlohmann_json_FOUND)
  add_executable(generate EXCLUDE_FROM_ALL generate/main.cc)
  target_link_libraries(generate PRIVATE flashway::compiled CLI11::CLI11 nlohmann_json::nlohmann_json)
  build_for_this_cpu(generate)
endif()

if(FLASHWAY_TEST_MPI)
  add_executable(ring ring.cc)
  target_link_libraries(ring PRIVATE flashway::compiled flashway::mpi)
endif()

# ./run test-cuda runs it on an installed flashway.
if(FLASHWAY_CUDA)
  find_package(CUDAToolkit REQUIRED)
  add_executable(on_gpu on_gpu.cc)
  target_link_libraries(on_gpu PRIVATE flashway::cuda CUDA::cudart)
endif()

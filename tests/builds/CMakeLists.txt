# The ways in which other people's programs build flashway.

# These test how the targets are exported, for which one instruction set is enough.
function(add_consumer_test way link flags)
  string(APPEND flags " -DHWY_COMPILE_ONLY_STATIC")
  add_test(NAME consumer_from_${way} WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMAND "${CMAKE_COMMAND}" -DWAY=${way} -DLINK=${link} "-DFLAGS=${flags}"
      "-DSOURCE=${PROJECT_SOURCE_DIR}" -DVERSION=${PROJECT_VERSION} "-DCOMPILER=${CMAKE_CXX_COMPILER}"
      "-Dhwy_DIR=${hwy_DIR}" "-DEigen3_DIR=${Eigen3_DIR}" -P consume.cmake)
  set_tests_properties(consumer_from_${way} PROPERTIES COST 30)
endfunction()
add_consumer_test(git flashway::flashway "")
add_consumer_test(archive flashway::kernels "")
add_consumer_test(install flashway::compiled "-O0 -ffast-math")

foreach(script installed fetching cross_fetching)
  add_test(NAME package_${script} WORKING_DIRECTORY "${CMAKE_CURRENT_SOURCE_DIR}"
    COMMAND "${CMAKE_COMMAND}" "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DBUILD=${PROJECT_BINARY_DIR}"
      "-DCOMPILER=${CMAKE_CXX_COMPILER}" "-DNM=${CMAKE_NM}"
      "-Dhwy_DIR=${hwy_DIR}" "-DEigen3_DIR=${Eigen3_DIR}" -P ${script}.cmake)
endforeach()

add_executable(highway_first_and_mixed_flags highway_first.cc native.cc)
# clang's own <cpuid.h> does not assemble in Intel's syntax.
set_source_files_properties(native.cc PROPERTIES COMPILE_OPTIONS
  "-march=native;$<$<AND:$<STREQUAL:${CMAKE_SYSTEM_PROCESSOR},x86_64>,$<CXX_COMPILER_ID:GNU>>:-masm=intel>")
target_link_libraries(highway_first_and_mixed_flags PRIVATE flashway::flashway)

add_executable(fast_math main.cc)
target_compile_options(fast_math PRIVATE -ffast-math)
target_link_options(fast_math PRIVATE -ffast-math)
add_executable(own_targets_first own_targets.cc)
add_executable(own_targets_last own_targets.cc)
target_compile_definitions(own_targets_last PRIVATE FLASHWAY_COMES_FIRST)
set_source_files_properties(own_targets.cc PROPERTIES COMPILE_OPTIONS -O0)
add_executable(reported_caches reported_caches.cc)
target_link_options(reported_caches PRIVATE LINKER:--wrap=sysconf)
foreach(program fast_math own_targets_first own_targets_last reported_caches)
  target_include_directories(${program} PRIVATE .)
  target_link_libraries(${program} PRIVATE flashway::compiled)
endforeach()
foreach(program highway_first_and_mixed_flags fast_math own_targets_first own_targets_last reported_caches)
  add_test(NAME builds_with_${program} COMMAND ${program})
endforeach()

# Header-only, these two have to stop with a message that names the way out.
function(add_refused_build name source)
  add_test(NAME refuses_${name} COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -M -MF /dev/null ${ARGN}
    "-I$<JOIN:$<TARGET_PROPERTY:fast_math,INCLUDE_DIRECTORIES>,;-I>" "${CMAKE_CURRENT_SOURCE_DIR}/${source}"
    COMMAND_EXPAND_LISTS)
  set_tests_properties(refuses_${name} PROPERTIES PASS_REGULAR_EXPRESSION "error.*Link flashway::compiled")
endfunction()
add_refused_build(fast_math main.cc -ffast-math)
add_refused_build(own_targets own_targets.cc)

add_test(NAME refuses_mutable_mask COMMAND "${CMAKE_CXX_COMPILER}" -std=c++20 -fsyntax-only
  "-I${flashway_INCLUDE_DIR}" "${CMAKE_CURRENT_SOURCE_DIR}/mutable_mask.cc")
set_tests_properties(refuses_mutable_mask PROPERTIES
  PASS_REGULAR_EXPRESSION "error[^\n]*check.. must be const.*error[^\n]*traits.. must be const")

# Each public header alone. The umbrella is header-only, and so brings in the kernels' headers.
file(GLOB headers RELATIVE "${flashway_INCLUDE_DIR}" CONFIGURE_DEPENDS
  "${flashway_INCLUDE_DIR}/flashway/*.h" "${flashway_INCLUDE_DIR}/flashway/mask/*.h")
if(NOT FLASHWAY_TEST_MPI)
  list(REMOVE_ITEM headers flashway/mpi.h)
endif()
add_library(headers_alone OBJECT)
target_link_libraries(headers_alone PRIVATE flashway::flashway $<$<BOOL:${FLASHWAY_TEST_MPI}>:flashway::mpi>)
set_target_properties(headers_alone PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
foreach(header IN LISTS headers)
  file(CONFIGURE OUTPUT "${header}.cc" CONTENT "#include <${header}>\n")
  target_sources(headers_alone PRIVATE "${CMAKE_CURRENT_BINARY_DIR}/${header}.cc")
  string(APPEND includes "#include <${header}>\n")
  if(NOT header STREQUAL "flashway/flashway.h")
    set_source_files_properties("${CMAKE_CURRENT_BINARY_DIR}/${header}.cc" PROPERTIES
      COMPILE_DEFINITIONS FLASHWAY_COMPILED)
  endif()
endforeach()

# The whole library, for clang-tidy, which takes it for a system's headers in every other unit.
file(CONFIGURE OUTPUT whole_library.cc CONTENT "${includes}#include <flashway/delta_rule/reference.h>
#include <flashway/compiled/compiled.cc>
#include <flashway/compiled/delta_rule.cc>\n")
add_library(whole_library OBJECT EXCLUDE_FROM_ALL "${CMAKE_CURRENT_BINARY_DIR}/whole_library.cc")
target_link_libraries(whole_library PRIVATE flashway::compiled $<$<BOOL:${FLASHWAY_TEST_MPI}>:flashway::mpi>)

# Manners as a guest.
function(add_compile_test name source)
  add_test(NAME ${name} COMMAND "${CMAKE_CXX_COMPILER}" ${ARGN} "-I${flashway_INCLUDE_DIR}"
    "-isystem$<JOIN:$<TARGET_PROPERTY:fast_math,INCLUDE_DIRECTORIES>,;-isystem>"
    "${CMAKE_CURRENT_SOURCE_DIR}/${source}" COMMAND_EXPAND_LISTS)
endfunction()
add_compile_test(builds_with_foreign_macros foreign_macros.cc -std=c++20 -fsyntax-only)
add_compile_test(refuses_cxx17_in_one_message ../../include/flashway/flashway.h -std=c++17 -fsyntax-only -xc++)
set_tests_properties(refuses_cxx17_in_one_message PROPERTIES
  PASS_REGULAR_EXPRESSION "error: [^\n]*C interface" FAIL_REGULAR_EXPRESSION " error: .* error: ")

add_library(plugin MODULE plugin.cc)
target_link_libraries(plugin PRIVATE flashway::flashway)
set_target_properties(plugin PROPERTIES CXX_VISIBILITY_PRESET hidden)
# g++'s unique symbols, of which the standard library has some, would keep it loaded.
target_compile_options(plugin PRIVATE $<$<CXX_COMPILER_ID:GNU>:-fno-gnu-unique>)
set_target_properties(plugin PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
add_executable(plugin_host plugin_host.cc)
target_link_libraries(plugin_host PRIVATE ${CMAKE_DL_LIBS})
add_test(NAME a_plugin_unloads_and_leaves_no_threads COMMAND plugin_host $<TARGET_FILE:plugin>)
set_tests_properties(a_plugin_unloads_and_leaves_no_threads PROPERTIES ENVIRONMENT FLASHWAY_NUM_THREADS=3)

find_package(OpenMP COMPONENTS CXX)
if(OpenMP_CXX_FOUND)
  add_executable(bound_by_openmp bound_by_openmp.cc)
  target_link_libraries(bound_by_openmp PRIVATE flashway::flashway OpenMP::OpenMP_CXX)
  set_target_properties(bound_by_openmp PROPERTIES BUILD_WITH_INSTALL_RPATH ON
    INSTALL_RPATH "$<TARGET_FILE_DIR:hwy::hwy>;${gtest_directory}")
  add_test(NAME openmp_binding_does_not_shrink_the_pool COMMAND bound_by_openmp)
  set_tests_properties(openmp_binding_does_not_shrink_the_pool PROPERTIES
    ENVIRONMENT "OMP_PROC_BIND=true;FLASHWAY_NUM_THREADS=")
endif()

get_directory_property(tests TESTS)
set_tests_properties(${tests} PROPERTIES LABELS packaging)
# These two are slow, and left to ./run matrix consumers.
set_tests_properties(consumer_from_archive consumer_from_install PROPERTIES LABELS consumers)

# These are slow, and left to ./run matrix warnings.
if(CMAKE_SYSTEM_PROCESSOR STREQUAL x86_64)
  add_compile_test(builds_the_reference_for_avx512_without_warnings strict_reference.cc -std=c++20
    -O3 -march=skylake-avx512 -Wall -Werror -DFLASHWAY_COMPILED -c -o /dev/null)
  # It includes Eigen first, so Highway cannot silence the warnings in g++'s own intrinsics.
  add_compile_test(builds_the_quick_start_for_zen3_without_warnings ../../examples/quick_start.cc -std=c++20
    -O3 -march=znver3 -Wall -Wextra -Werror -c -o /dev/null)
  set_tests_properties(builds_the_reference_for_avx512_without_warnings
    builds_the_quick_start_for_zen3_without_warnings PROPERTIES LABELS warnings COST 30)
endif()

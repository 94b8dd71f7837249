# A program that knows only the installed ggml package links, and its calls reach flashway.
set(work "${BUILD}/installed")
file(REMOVE_RECURSE "${work}")
file(WRITE "${work}/CMakeLists.txt" "
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES C CXX)
find_package(ggml REQUIRED)
add_executable(one_call \"${CMAKE_CURRENT_LIST_DIR}/one_call.cc\")
target_link_libraries(one_call PRIVATE ggml::ggml)
")
foreach(step "--install;${BUILD};--prefix;${work}/prefix"
    "-S;${work};-B;${work}/build;-DCMAKE_PREFIX_PATH=${work}/prefix" "--build;${work}/build")
  execute_process(COMMAND "${CMAKE_COMMAND}" ${step} COMMAND_ERROR_IS_FATAL ANY)
endforeach()
set(COMMAND "${work}/build/one_call")
set(PATTERN "flashway: on")
include("${CMAKE_CURRENT_LIST_DIR}/prints.cmake")

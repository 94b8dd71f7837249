# In a project with CMake 3.28's policies, an installed flashway's kernels are not scanned for modules.
include("${CMAKE_CURRENT_LIST_DIR}/temporary.cmake")

run("${CMAKE_COMMAND}" -S "${SOURCE}" -B package -DBUILD_TESTING=OFF -DFLASHWAY_EIGEN=OFF ${SETTINGS})
run("${CMAKE_COMMAND}" --install package --prefix "${work}/prefix")
file(WRITE "${work}/user/CMakeLists.txt" [[
  cmake_minimum_required(VERSION 3.28)
  project(user LANGUAGES CXX)
  find_package(flashway REQUIRED COMPONENTS kernels)
]])
run("${CMAKE_COMMAND}" -S user -B build "-Dflashway_ROOT=${work}/prefix" ${SETTINGS})
execute_process(COMMAND ninja -C "${work}/build" -t commands flashway_kernels OUTPUT_VARIABLE commands)
file(REMOVE_RECURSE "${work}")
if(NOT commands MATCHES "compiled\\.cc" OR commands MATCHES "-format=p1689")
  message(FATAL_ERROR "expected the kernels to be compiled with no scan, but got:\n${commands}")
endif()

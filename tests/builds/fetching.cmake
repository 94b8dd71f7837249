# What configuring does without Highway: with fetching off, with a bad archive, and with a good one.
include("${CMAKE_CURRENT_LIST_DIR}/temporary.cmake")
unset(ENV{FLASHWAY_HIGHWAY_ARCHIVE})

# Only packages under the temporary folder can be found.
function(configure_says expected)
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${SOURCE}" -B "${work}/build" -DBUILD_TESTING=OFF
    -DFLASHWAY_FETCH=OFF "-DCMAKE_FIND_ROOT_PATH=${work}" -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY
    "-DEigen3_DIR=${Eigen3_DIR}" ${ARGN} OUTPUT_VARIABLE text ERROR_VARIABLE text)
  string(REGEX REPLACE "[ \n]+" " " text "${text}")
  if(NOT text MATCHES "${expected}")
    file(REMOVE_RECURSE "${work}")
    message(FATAL_ERROR "expected \"${expected}\" in: ${text}")
  endif()
endfunction()

configure_says("needs hwy 1.2 or later.*FLASHWAY_FETCH=ON.*FLASHWAY_HIGHWAY_ARCHIVE")
configure_says("needs hwy 1.2 or later.*FETCHCONTENT_FULLY_DISCONNECTED=OFF" -DFLASHWAY_FETCH=ON
  -DFETCHCONTENT_FULLY_DISCONNECTED=ON)
configure_says("missing.tar.gz, which does not exist" "-DFLASHWAY_HIGHWAY_ARCHIVE=${work}/missing.tar.gz")

# A package of that name with nothing in it is enough to follow an archive to its installation.
file(WRITE "${work}/highway/hwy-config.cmake" "add_library(hwy::hwy INTERFACE IMPORTED)")
file(WRITE "${work}/highway/hwy-config-version.cmake" "set(PACKAGE_VERSION_COMPATIBLE TRUE)")
file(WRITE "${work}/highway/CMakeLists.txt" [[
  cmake_minimum_required(VERSION 3.21)
  project(hwy NONE)
  install(FILES hwy-config.cmake hwy-config-version.cmake DESTINATION lib/cmake/hwy)
]])
run("${CMAKE_COMMAND}" -E tar czf highway.tar.gz highway)
configure_says("Build files have been written" "-DFLASHWAY_HIGHWAY_ARCHIVE=${work}/highway.tar.gz")
run("${CMAKE_COMMAND}" --install build --prefix prefix)
run(test -f prefix/lib/cmake/hwy/hwy-config.cmake)
file(REMOVE_RECURSE "${work}")

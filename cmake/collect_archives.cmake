# Gathers the archives that Python's source package carries: cmake -DFOLDER=... -P collect_archives.cmake
cmake_minimum_required(VERSION 3.21)
include("${CMAKE_CURRENT_LIST_DIR}/dependencies.cmake")

foreach(name HIGHWAY EIGEN)
  set(FLASHWAY_${name}_ARCHIVE "$ENV{FLASHWAY_${name}_ARCHIVE}")
  list(SUBLIST flashway_${name} 2 2 release)
  flashway_get_archive(${name} ${release} "${FOLDER}/${name}")
  file(REAL_PATH "${archive}" archive)  # A link would be copied as a link.
  file(COPY "${archive}" DESTINATION "${FOLDER}/${name}")
endforeach()

# Installs the headers, the CMake package and the pkg-config file.
include(CMakePackageConfigHelpers)

function(flashway_install_pkg_config name folder requires flags libraries)
  file(RELATIVE_PATH to_prefix "/${folder}/pkgconfig" "/")
  configure_file("${PROJECT_SOURCE_DIR}/cmake/flashway.pc.in" "${PROJECT_BINARY_DIR}/${name}.pc" @ONLY)
  install(FILES "${PROJECT_BINARY_DIR}/${name}.pc" DESTINATION "${folder}/pkgconfig")
endfunction()

set(package_dir "${CMAKE_INSTALL_DATADIR}/cmake/flashway")
configure_package_config_file(cmake/flashwayConfig.cmake.in flashwayConfig.cmake
  INSTALL_DESTINATION "${package_dir}" PATH_VARS CMAKE_INSTALL_INCLUDEDIR CMAKE_INSTALL_LIBDIR)
write_basic_package_version_file(flashwayConfigVersion.cmake
  COMPATIBILITY AnyNewerVersion ARCH_INDEPENDENT)
install(DIRECTORY include/flashway TYPE INCLUDE)
install(FILES "${PROJECT_BINARY_DIR}/flashwayConfig.cmake"
  "${PROJECT_BINARY_DIR}/flashwayConfigVersion.cmake" DESTINATION "${package_dir}")
install(FILES LICENSE TYPE DOC)
flashway_install_pkg_config(flashway "${CMAKE_INSTALL_DATADIR}" "libhwy >= 1.2, eigen3 >= 3.4" -pthread -pthread)

# What was fetched goes along, or the installed package could not find it.
foreach(name HIGHWAY EIGEN)
  install(DIRECTORY "${FLASHWAY_FETCH_DIR}/${name}/" DESTINATION . OPTIONAL PATTERN "*.pc" EXCLUDE)
  file(GLOB descriptions "${FLASHWAY_FETCH_DIR}/${name}/*/pkgconfig/*.pc")
  foreach(description IN LISTS descriptions)
    file(READ "${description}" text)
    string(REPLACE "${FLASHWAY_FETCH_DIR}/${name}" "\${pcfiledir}/../.." text "${text}")
    cmake_path(GET description FILENAME file)
    file(WRITE "${PROJECT_BINARY_DIR}/${file}" "${text}")
    install(FILES "${PROJECT_BINARY_DIR}/${file}" DESTINATION share/pkgconfig)
  endforeach()
endforeach()

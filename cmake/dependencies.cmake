# Finds each library, or else fetches its pinned release and installs that under the build folder.
# Either way the rest of the build sees an ordinary package.

option(FLASHWAY_FETCH "Download the libraries that are missing or too old" ON)
set(FLASHWAY_FETCH_DIR "${PROJECT_BINARY_DIR}/fetched" CACHE PATH "Where those are built and installed")
# Python's source package has a folder here for each library that it carries. A checkout has none.
set(flashway_carried "${CMAKE_CURRENT_LIST_DIR}/../archives")

# The package, its oldest version, its release, that file's SHA-256, and the settings to build it with.
set(flashway_HIGHWAY hwy 1.2 https://github.com/google/highway/archive/refs/tags/1.3.0.tar.gz
  07b3c1ba2c1096878a85a31a5b9b3757427af963b1141ca904db2f9f4afe0bc2
  -DHWY_ENABLE_CONTRIB=OFF -DHWY_ENABLE_EXAMPLES=OFF -DHWY_ENABLE_TESTS=OFF -DHWY_FORCE_STATIC_LIBS=ON)
set(flashway_EIGEN Eigen3 3.4 https://gitlab.com/libeigen/eigen/-/archive/5.0.1/eigen-5.0.1.tar.gz
  e9c326dc8c05cd1e044c71f30f1b2e34a6161a3b6ecf445d56b53ff1669e3dec
  -DEIGEN_BUILD_BLAS=OFF -DEIGEN_BUILD_LAPACK=OFF -DEIGEN_BUILD_DOC=OFF -DEIGEN_BUILD_DEMOS=OFF
  -DCMAKE_Fortran_COMPILER=NOTFOUND -DCMAKE_EXPORT_NO_PACKAGE_REGISTRY=ON)
set(flashway_GOOGLETEST GTest 1.12 https://github.com/google/googletest/archive/refs/tags/v1.18.0.tar.gz
  6e3191c1455468b3fc35a417fb565c1c5071aee1b7e7f85e30cf48a98d37d8b5)
set(flashway_BENCHMARK benchmark 1.7 https://github.com/google/benchmark/archive/v1.9.5.tar.gz
  9631341c82bac4a288bef951f8b26b41f69021794184ece969f8473977eaa340
  -DBENCHMARK_ENABLE_TESTING=OFF -DBENCHMARK_ENABLE_WERROR=OFF -DBENCHMARK_INSTALL_DOCS=OFF)
set(flashway_CLI11 CLI11 2.1 https://github.com/CLIUtils/CLI11/archive/v2.7.2.tar.gz
  46eef3101da70852ec7af026e09d485ccee81813331c8c6052d39344443b83da
  -DCLI11_BUILD_TESTS=OFF -DCLI11_BUILD_EXAMPLES=OFF -DCLI11_BUILD_DOCS=OFF)
set(flashway_JSON nlohmann_json 3.11 https://github.com/nlohmann/json/archive/v3.12.0.tar.gz
  4b92eb0c06d10683f7447ce9406cb97cd4b453be18d7279320f7b2f025c10187 -DJSON_BuildTests=OFF)

# Writes an initial cache with which another project builds for the same machine as this one. A
# toolchain file names its own settings in CMAKE_TRY_COMPILE_PLATFORM_VARIABLES.
function(flashway_write_toolchain_settings file)
  set(patterns TOOLCHAIN_FILE MAKE_PROGRAM "GENERATOR_(INSTANCE|PLATFORM|TOOLSET)" AR RANLIB LINKER_TYPE
    "(C|CXX)_COMPILER(_ARG1|_TARGET|_EXTERNAL_TOOLCHAIN)?" "(C|CXX|EXE_LINKER)_FLAGS" "SYSROOT.*"
    "FIND_ROOT_PATH.*" "TRY_COMPILE_(TARGET_TYPE|PLATFORM_VARIABLES)" CROSSCOMPILING_EMULATOR
    MSVC_RUNTIME_LIBRARY "OSX_(ARCHITECTURES|DEPLOYMENT_TARGET|SYSROOT)"
    "ANDROID_(API|ARCH_ABI|ARM_MODE|ARM_NEON|EXCEPTIONS|NDK|NDK_TOOLCHAIN_VERSION|RTTI|STANDALONE_TOOLCHAIN|STL_TYPE)")
  if(CMAKE_CROSSCOMPILING)  # To set these at all makes a cross build.
    list(APPEND patterns "SYSTEM_(NAME|PROCESSOR|VERSION)")
  endif()
  list(JOIN patterns "|" pattern)
  get_cmake_property(variables VARIABLES)
  get_cmake_property(cached CACHE_VARIABLES)
  list(FILTER variables INCLUDE REGEX "^CMAKE_(${pattern})$")
  list(FILTER cached INCLUDE REGEX "^ANDROID_")
  set(text "")
  foreach(variable IN LISTS variables cached CMAKE_TRY_COMPILE_PLATFORM_VARIABLES)
    if(NOT "${${variable}}" STREQUAL "")
      string(APPEND text "set(${variable} [==[${${variable}}]==] CACHE STRING \"\")\n")
    endif()
  endforeach()
  file(WRITE "${file}" "${text}")
endfunction()

# Sets `archive` to FLASHWAY_<name>_ARCHIVE, or else to the pinned release, downloaded into the folder.
function(flashway_get_archive name url sha256 folder)
  set(archive "${FLASHWAY_${name}_ARCHIVE}")
  if(NOT archive)
    message(STATUS "flashway: downloading ${url}")
    cmake_path(GET url FILENAME file)
    set(archive "${folder}/${file}")
    file(DOWNLOAD "${url}" "${archive}" TLS_VERIFY ON INACTIVITY_TIMEOUT 60 STATUS status)
    file(SHA256 "${archive}" found)
    if(NOT found STREQUAL sha256)
      message(FATAL_ERROR "flashway: downloading ${url} did not give the pinned file (${status}). "
        "Install that library, or set FLASHWAY_${name}_ARCHIVE to a local archive of its source.")
    endif()
  elseif(NOT EXISTS "${archive}")
    message(FATAL_ERROR "flashway: FLASHWAY_${name}_ARCHIVE is ${archive}, which does not exist.")
  endif()
  set(archive "${archive}" PARENT_SCOPE)
endfunction()

function(flashway_fetch name url sha256)
  set(work "${FLASHWAY_FETCH_DIR}/${name}-work")
  file(REMOVE_RECURSE "${work}")
  flashway_get_archive(${name} "${url}" ${sha256} "${work}")
  file(ARCHIVE_EXTRACT INPUT "${archive}" DESTINATION "${work}/source")
  file(GLOB source "${work}/source/*")

  flashway_write_toolchain_settings("${work}/toolchain_settings.cmake")
  message(STATUS "flashway: building ${archive}")
  execute_process(COMMAND "${CMAKE_COMMAND}" -S "${source}" -B "${work}/build" -G "${CMAKE_GENERATOR}"
    -C "${work}/toolchain_settings.cmake"
    --no-warn-unused-cli -Wno-dev -Wno-deprecated -DCMAKE_BUILD_TYPE=Release -DBUILD_TESTING=OFF
    -DCMAKE_POSITION_INDEPENDENT_CODE=ON -DCMAKE_INSTALL_LIBDIR=lib -DCMAKE_POLICY_VERSION_MINIMUM=3.5
    "-DCMAKE_INSTALL_PREFIX=${FLASHWAY_FETCH_DIR}/${name}" ${ARGN}
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  execute_process(COMMAND "${CMAKE_COMMAND}" --build "${work}/build" --config Release
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  # DESTDIR, or a toolchain's staging prefix, would send the files elsewhere.
  execute_process(COMMAND "${CMAKE_COMMAND}" -E env --unset=DESTDIR
    "${CMAKE_COMMAND}" --install "${work}/build" --config Release --prefix "${FLASHWAY_FETCH_DIR}/${name}"
    OUTPUT_QUIET COMMAND_ERROR_IS_FATAL ANY)
  file(GLOB notices "${source}/LICENSE*" "${source}/COPYING*")
  file(COPY ${notices} DESTINATION "${FLASHWAY_FETCH_DIR}/${name}/share/doc/${name}")
  file(REMOVE_RECURSE "${work}")
endfunction()

# What was fetched is built for the target, but may lie outside a cross build's roots.
macro(flashway_find_fetched name)
  foreach(flashway_wanted ${flashway_version} ${flashway_oldest})
    if(NOT ${flashway_package}_FOUND)
      find_package(${flashway_package} ${flashway_wanted} CONFIG QUIET
        PATHS "${FLASHWAY_FETCH_DIR}/${name}" NO_DEFAULT_PATH NO_CMAKE_FIND_ROOT_PATH)
    endif()
  endforeach()
endmacro()

# flashway_find(NAME [OPTIONAL]). An optional library is left out where fetching is off.
macro(flashway_find name)
  set(flashway_recipe ${flashway_${name}})
  list(POP_FRONT flashway_recipe flashway_package flashway_oldest)
  if(NOT FLASHWAY_${name}_ARCHIVE)
    set(FLASHWAY_${name}_ARCHIVE "$ENV{FLASHWAY_${name}_ARCHIVE}" CACHE FILEPATH
      "A local archive to build, in place of downloading ${flashway_package}" FORCE)
  endif()
  if(NOT FLASHWAY_${name}_ARCHIVE)
    file(GLOB FLASHWAY_${name}_ARCHIVE "${flashway_carried}/${name}/*")
  endif()
  if(flashway_package STREQUAL "Eigen3")  # Its 3.4 and 5 each turn down a request for the other.
    set(flashway_version 3.4...<6)
  else()
    set(flashway_version ${flashway_oldest})
  endif()

  # A request that is turned down would also forget the folder that the user named.
  set(flashway_named_folder ${${flashway_package}_DIR})
  foreach(flashway_wanted ${flashway_version} ${flashway_oldest})
    if(NOT ${flashway_package}_FOUND)
      if(flashway_named_folder AND NOT ${flashway_package}_DIR)  # A toolchain's root would move a hint.
        set(${flashway_package}_DIR "${flashway_named_folder}" CACHE PATH "The package's folder" FORCE)
      endif()
      find_package(${flashway_package} ${flashway_wanted} CONFIG QUIET
        HINTS ${flashway_named_folder} ${flashway_${name}_SEARCH})
    endif()
  endforeach()
  flashway_find_fetched(${name})

  if(FETCHCONTENT_FULLY_DISCONNECTED)
    set(flashway_to_download "FETCHCONTENT_FULLY_DISCONNECTED=OFF and FLASHWAY_FETCH=ON")
  else()
    set(flashway_to_download "FLASHWAY_FETCH=ON")
  endif()
  if(NOT ${flashway_package}_FOUND AND NOT CMAKE_DISABLE_FIND_PACKAGE_${flashway_package}
      AND (FLASHWAY_${name}_ARCHIVE OR (FLASHWAY_FETCH AND NOT FETCHCONTENT_FULLY_DISCONNECTED)))
    flashway_fetch(${name} ${flashway_recipe})
    flashway_find_fetched(${name})
  endif()
  if(NOT ${flashway_package}_FOUND AND NOT "${ARGN}" STREQUAL "OPTIONAL")
    message(FATAL_ERROR "flashway needs ${flashway_package} ${flashway_oldest} or later. Install it and add "
      "its prefix to CMAKE_PREFIX_PATH, or set ${flashway_to_download} to download it, or set "
      "FLASHWAY_${name}_ARCHIVE to a local archive of its source.")
  endif()
endmacro()

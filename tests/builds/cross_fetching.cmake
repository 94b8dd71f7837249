# A cross build gives its toolchain's settings to the Highway that it builds, and then finds that
# outside its roots. So does a project on the flashway that it installs.
include("${CMAKE_CURRENT_LIST_DIR}/temporary.cmake")

file(CONFIGURE OUTPUT "${work}/toolchain.cmake" @ONLY CONTENT [[
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_FIND_ROOT_PATH "@work@/root")
  set(CMAKE_FIND_ROOT_PATH_MODE_PACKAGE ONLY)
  set(CMAKE_STAGING_PREFIX "@work@/stage")
  set(CMAKE_TRY_COMPILE_PLATFORM_VARIABLES BOARD)
]])
set(toolchain --no-warn-unused-cli "-DCMAKE_TOOLCHAIN_FILE=${work}/toolchain.cmake"
  "-DCMAKE_CXX_COMPILER=${COMPILER}")

# This stands in for Highway, and stops unless it gets each setting.
set(settings ANDROID_ABI=arm64-v8a CMAKE_ANDROID_ARCH_ABI=x86 BOARD=pi CMAKE_SYSTEM_VERSION=28
  "CMAKE_SYSROOT_LINK=${work}/root" CMAKE_TRY_COMPILE_TARGET_TYPE=STATIC_LIBRARY
  CMAKE_OSX_SYSROOT=iphoneos "CMAKE_C_FLAGS=-DA -DB" CMAKE_EXE_LINKER_FLAGS=-s)
file(WRITE "${work}/highway/hwy-config.cmake" "add_library(hwy::hwy INTERFACE IMPORTED)")
file(WRITE "${work}/highway/hwy-config-version.cmake" "set(PACKAGE_VERSION_COMPATIBLE TRUE)")
file(CONFIGURE OUTPUT "${work}/highway/CMakeLists.txt" @ONLY CONTENT [[
  cmake_minimum_required(VERSION 3.21)
  project(hwy NONE)
  set(settings "@settings@")
  foreach(setting IN LISTS settings)
    string(REGEX MATCH "^[^=]+" name "${setting}")
    if(NOT "${name}=${${name}}" STREQUAL setting)
      message(FATAL_ERROR "expected ${setting}, but got ${name}=${${name}}")
    endif()
  endforeach()
  install(FILES hwy-config.cmake hwy-config-version.cmake DESTINATION lib/cmake/hwy)
]])
run("${CMAKE_COMMAND}" -E tar czf highway.tar.gz highway)

list(TRANSFORM settings PREPEND -D)
run("${CMAKE_COMMAND}" -S "${SOURCE}" -B build -DBUILD_TESTING=OFF -DFLASHWAY_EIGEN=OFF
  "-DFLASHWAY_HIGHWAY_ARCHIVE=${work}/highway.tar.gz" ${toolchain} ${settings})
run("${CMAKE_COMMAND}" --install build --prefix "${work}/prefix")

file(WRITE "${work}/user/CMakeLists.txt" [[
  cmake_minimum_required(VERSION 3.21)
  project(user LANGUAGES CXX)
  find_package(flashway REQUIRED COMPONENTS kernels)
]])
run("${CMAKE_COMMAND}" -S user -B user/build "-Dflashway_DIR=${work}/prefix/share/cmake/flashway" ${toolchain})
file(REMOVE_RECURSE "${work}")

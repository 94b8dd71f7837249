# Someone else's static library, which uses flashway privately and installs itself as a package.
cmake_minimum_required(VERSION 3.21)
project(model LANGUAGES CXX)

if(LINK STREQUAL "flashway::kernels")
  set(components COMPONENTS kernels)
endif()
if(GIT_URL)
  set(FLASHWAY_INSTALL ON)  # The library's own users need flashway's package too.
  include(FetchContent)
  FetchContent_Declare(flashway GIT_REPOSITORY "${GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(flashway)
else()
  find_package(flashway 0.1 REQUIRED ${components})
endif()

add_library(model STATIC model.cc)
target_link_libraries(model PRIVATE ${LINK})

install(TARGETS model EXPORT model)
install(EXPORT model DESTINATION share/cmake/model FILE modelTargets.cmake)
file(CONFIGURE OUTPUT modelConfig.cmake @ONLY CONTENT [[
  include(CMakeFindDependencyMacro)
  find_dependency(flashway @components@)
  include("${CMAKE_CURRENT_LIST_DIR}/modelTargets.cmake")
]])
install(FILES "${PROJECT_BINARY_DIR}/modelConfig.cmake" DESTINATION share/cmake/model)

# Someone else's project. consume.cmake copies it out of the checkout.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

if(GIT_URL)
  include(FetchContent)
  FetchContent_Declare(flashway GIT_REPOSITORY "${GIT_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(flashway)
else()
  find_package(flashway 0.1 REQUIRED)
endif()

add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE ${LINK})

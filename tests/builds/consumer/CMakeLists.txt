# A program on that library, which knows nothing of flashway.
cmake_minimum_required(VERSION 3.21)
project(consumer LANGUAGES CXX)

find_package(model REQUIRED)
add_executable(consumer main.cc)
target_link_libraries(consumer PRIVATE model)

# An inference engine that is stuck with C++17, and a program in C, on the installed flashway::c.
cmake_minimum_required(VERSION 3.21)
project(engine LANGUAGES C CXX)

find_package(flashway 0.1 REQUIRED COMPONENTS c)

add_executable(engine engine.cc)
set_target_properties(engine PROPERTIES CXX_STANDARD 17 CXX_EXTENSIONS OFF)
target_compile_options(engine PRIVATE -fno-exceptions -fno-rtti -Wall -Wextra -Werror)
target_link_libraries(engine PRIVATE flashway::c)

add_executable(from_c from_c.c)
target_link_libraries(from_c PRIVATE flashway::c)

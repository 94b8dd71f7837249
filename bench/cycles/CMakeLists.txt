# The programs that ./run cycles traces: the library's, or with GGML_SOURCE that of ggml.
cmake_minimum_required(VERSION 3.21)
project(flashway_cycles LANGUAGES C CXX)
cmake_path(SET flashway NORMALIZE "${PROJECT_SOURCE_DIR}/../..")
# The tracer reads the instructions from one file, at fixed addresses.
add_link_options(-static)

if(GGML_SOURCE)
  set(BUILD_SHARED_LIBS OFF)
  set(GGML_LLAMAFILE ON)  # As llama.cpp sets it.
  add_subdirectory("${GGML_SOURCE}" ggml)
  add_executable(one_call one_ggml_call.cc)
  target_link_libraries(one_call PRIVATE ggml)
else()
  include("${flashway}/cmake/dependencies.cmake")
  flashway_find(HIGHWAY)
  add_executable(one_call one_call.cc "${flashway}/include/flashway/compiled/compiled.cc")
  target_include_directories(one_call PRIVATE "${flashway}/include")
  target_include_directories(one_call SYSTEM PRIVATE $<TARGET_PROPERTY:hwy::hwy,INTERFACE_INCLUDE_DIRECTORIES>)
  target_compile_definitions(one_call PRIVATE FLASHWAY_COMPILED HWY_COMPILE_ONLY_STATIC HWY_DISABLE_PCLMUL_AES)
  target_compile_options(one_call PRIVATE -O2 -ffp-contract=fast -Wno-psabi)
endif()
target_compile_features(one_call PRIVATE cxx_std_20)

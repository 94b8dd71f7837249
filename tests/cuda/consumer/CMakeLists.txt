# The example, on an installed flashway::cuda.
cmake_minimum_required(VERSION 3.21)
project(on_gpu LANGUAGES CXX)
find_package(flashway REQUIRED COMPONENTS cuda)
find_package(CUDAToolkit REQUIRED)
add_executable(on_gpu ../../../examples/on_gpu.cc)
target_link_libraries(on_gpu PRIVATE flashway::cuda CUDA::cudart)

# flashway::cuda. docs/cuda.md says where its libraries come from.
if(NOT DEFINED CMAKE_CUDA_ARCHITECTURES)
  set(CMAKE_CUDA_ARCHITECTURES 80 90-real 100-real)  # Other GPUs compile the first one's PTX.
endif()
enable_language(CUDA)
find_package(CUDAToolkit 13 REQUIRED)

# NVIDIA's Python packages hold no CMake files, and no library without its version.
set(hints "${CUDAToolkit_LIBRARY_DIR}/.." "${CUDAToolkit_BIN_DIR}/..")
find_path(FLASHWAY_CUDNN_INCLUDE_DIR cudnn.h HINTS ${hints} PATH_SUFFIXES include)
find_library(FLASHWAY_CUDNN_LIBRARY NAMES cudnn libcudnn.so.9 NAMES_PER_DIR HINTS ${hints} PATH_SUFFIXES lib lib64)
find_path(FLASHWAY_CUDNN_FRONTEND_DIR cudnn_frontend.h PATH_SUFFIXES include)
if(NOT (FLASHWAY_CUDNN_INCLUDE_DIR AND FLASHWAY_CUDNN_LIBRARY AND FLASHWAY_CUDNN_FRONTEND_DIR))
  message(FATAL_ERROR "flashway::cuda needs cuDNN 9.19 and its frontend 1.35, or later ones. Add their "
    "folders to CMAKE_PREFIX_PATH. Found: ${FLASHWAY_CUDNN_INCLUDE_DIR}, ${FLASHWAY_CUDNN_LIBRARY} and "
    "${FLASHWAY_CUDNN_FRONTEND_DIR}.")
endif()

add_library(flashway_cuda SHARED arguments.cc device.cc graph.cc launch.cu layer.cc operands.cc pass.cc plan.cc)
add_library(flashway::cuda ALIAS flashway_cuda)
# cuDNN is public, or a program would load another version that lies beside the toolkit's libraries.
target_link_libraries(flashway_cuda PUBLIC $<BUILD_INTERFACE:flashway_headers> "${FLASHWAY_CUDNN_LIBRARY}"
  PRIVATE CUDA::cudart CUDA::nvrtc ${CMAKE_DL_LIBS})
target_include_directories(flashway_cuda SYSTEM PRIVATE "${FLASHWAY_CUDNN_INCLUDE_DIR}" "${FLASHWAY_CUDNN_FRONTEND_DIR}")
# The helpers test for NaN and infinities, whatever the project's own flags are.
target_compile_options(flashway_cuda PRIVATE $<$<COMPILE_LANGUAGE:CXX>:-fno-fast-math>
  $<$<COMPILE_LANGUAGE:CUDA>:-std=c++20 --expt-relaxed-constexpr>)
# The frontend only builds graphs, and optimising it takes minutes.
set_source_files_properties(graph.cc PROPERTIES COMPILE_OPTIONS "-O1;-fvisibility=hidden")
set_target_properties(flashway_cuda PROPERTIES EXPORT_NAME cuda CUDA_RUNTIME_LIBRARY Shared
  VERSION ${PROJECT_VERSION} INSTALL_RPATH_USE_LINK_PATH ON CXX_SCAN_FOR_MODULES OFF)

if(FLASHWAY_INSTALL)
  install(TARGETS flashway_cuda EXPORT flashway_cuda)
  install(EXPORT flashway_cuda NAMESPACE flashway:: DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/flashway")
endif()

# The package's native part, an extension module that links no framework.
find_package(Python REQUIRED COMPONENTS Interpreter Development.Module)
# Two packages give only headers: XLA's FFI, and DLPack.
foreach(package jaxlib tvm_ffi)
  execute_process(COMMAND "${Python_EXECUTABLE}" -c
    "import importlib.util; print(importlib.util.find_spec('${package}').submodule_search_locations[0])"
    OUTPUT_VARIABLE ${package} OUTPUT_STRIP_TRAILING_WHITESPACE COMMAND_ERROR_IS_FATAL ANY)
endforeach()

# Both languages take the numbers that they exchange from one table.
set(codes "${CMAKE_CURRENT_SOURCE_DIR}/flashway/_core/codes.py")
execute_process(COMMAND "${Python_EXECUTABLE}" "${CMAKE_CURRENT_SOURCE_DIR}/native/write_codes.py" "${codes}"
  OUTPUT_VARIABLE header COMMAND_ERROR_IS_FATAL ANY)
file(CONFIGURE OUTPUT generated/codes.h CONTENT "${header}")
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${codes}")

Python_add_library(flashway_python MODULE native/module.cc native/reference.cc native/steps.cc native/xla.cc)
target_link_libraries(flashway_python PRIVATE flashway_compiled)
target_include_directories(flashway_python SYSTEM PRIVATE "${jaxlib}/include" "${tvm_ffi}/include"
  "${CMAKE_CURRENT_BINARY_DIR}/generated")
target_compile_definitions(flashway_python PRIVATE FLASHWAY_PYTHON_VERSION="${PROJECT_VERSION}")
# The headers of some jaxlib releases name a member like its type, which g++ refuses.
set_source_files_properties(native/xla.cc PROPERTIES COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-fpermissive>)
set_target_properties(flashway_python PROPERTIES OUTPUT_NAME _kernels)
# A free-threaded Python has no stable ABI, and scikit-build-core then leaves this empty.
if(SKBUILD_SABI_COMPONENT OR NOT SKBUILD)
  target_compile_definitions(flashway_python PRIVATE Py_LIMITED_API=0x030A0000)
  set_target_properties(flashway_python PROPERTIES SUFFIX .abi3.so)
endif()
# Nothing else is exported, so that another copy of Highway or Eigen in the process cannot clash.
if(APPLE)
  target_link_options(flashway_python PRIVATE "LINKER:-exported_symbol,_PyInit__kernels")
else()
  file(CONFIGURE OUTPUT exports.map CONTENT "{ global: PyInit__kernels; local: *; };")
  target_link_options(flashway_python PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_BINARY_DIR}/exports.map")
endif()

if(SKBUILD)
  install(TARGETS flashway_python LIBRARY DESTINATION flashway)
  # The notice for the Highway that is linked in.
  install(DIRECTORY "${FLASHWAY_FETCH_DIR}/HIGHWAY/share/doc/HIGHWAY/" DESTINATION "${SKBUILD_METADATA_DIR}/licenses/highway")
endif()

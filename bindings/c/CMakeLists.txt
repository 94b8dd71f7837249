# flashway::c. Its binary interface only grows, so the version in its file name stays 1.
add_library(flashway_c SHARED cache.cc calls.cc delta_rule.cc indexer.cc masks.cc)
add_library(flashway::c ALIAS flashway_c)
target_link_libraries(flashway_c PRIVATE flashway_kernels)
target_include_directories(flashway_c PUBLIC "$<BUILD_INTERFACE:${flashway_INCLUDE_DIR}>"
  "$<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>")
target_compile_definitions(flashway_c PRIVATE FLASHWAY_C_BUILDING)
set_target_properties(flashway_c PROPERTIES EXPORT_NAME c SOVERSION 1 CXX_VISIBILITY_PRESET hidden UNITY_BUILD ON)
# A shared Highway may lie where the loader does not look, as conda's does.
if(TARGET hwy::hwy)
  set_property(TARGET flashway_c APPEND PROPERTY INSTALL_RPATH
    "$<$<STREQUAL:$<TARGET_PROPERTY:hwy::hwy,TYPE>,SHARED_LIBRARY>:$<TARGET_FILE_DIR:hwy::hwy>>")
endif()
# Visibility alone would still export the standard library's templates.
if(APPLE)
  target_link_options(flashway_c PRIVATE "LINKER:-exported_symbol,_flashway_*")
elseif(NOT WIN32)
  target_link_options(flashway_c PRIVATE "LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map")
endif()

if(FLASHWAY_INSTALL)
  install(TARGETS flashway_c EXPORT flashway_c)
  install(EXPORT flashway_c NAMESPACE flashway:: DESTINATION "${CMAKE_INSTALL_LIBDIR}/cmake/flashway")
  flashway_install_pkg_config(flashway-c "${CMAKE_INSTALL_LIBDIR}" "" "" "-L\${prefix}/${CMAKE_INSTALL_LIBDIR} -lflashway_c")
endif()

# Programs written against a release. They must keep working as they are, so never edit them.
foreach(program core options paged_cache patterns serving)
  add_executable(released_${program} ${program}.cc)
  target_link_libraries(released_${program} PRIVATE shared_reference)
  target_compile_options(released_${program} PRIVATE -Wno-conversion -Wno-sign-conversion -Wno-shadow)
  set_target_properties(released_${program} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
  add_test(NAME released_${program} COMMAND released_${program})
endforeach()

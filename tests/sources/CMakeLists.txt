# Tests that only read the sources.

add_test(NAME includes_point_down COMMAND "${CMAKE_COMMAND}" "-DINCLUDE_DIR=${flashway_INCLUDE_DIR}"
  -P "${CMAKE_CURRENT_SOURCE_DIR}/includes.cmake")
add_test(NAME an_include_that_points_up_is_found COMMAND "${CMAKE_COMMAND}"
  "-DINCLUDE_DIR=${CMAKE_CURRENT_SOURCE_DIR}/upward" -P "${CMAKE_CURRENT_SOURCE_DIR}/includes.cmake")
set_tests_properties(an_include_that_points_up_is_found PROPERTIES PASS_REGULAR_EXPRESSION "which is above it")

set(shown "-DSOURCE=${PROJECT_SOURCE_DIR}" -P "${CMAKE_CURRENT_SOURCE_DIR}/shown.cmake")
add_test(NAME readme_shows_the_quick_start COMMAND "${CMAKE_COMMAND}" -DPAGE=README.md -DEXAMPLES=quick_start ${shown})
add_test(NAME guide_shows_its_examples
  COMMAND "${CMAKE_COMMAND}" -DPAGE=docs/guide.md -DEXAMPLES=guide/fit,guide/tune,guide/check ${shown})

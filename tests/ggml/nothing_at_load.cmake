# Fails if OBJECT has code that runs when its library is loaded or unloaded.
execute_process(COMMAND "${READELF}" --wide --section-headers "${OBJECT}" OUTPUT_VARIABLE sections
  COMMAND_ERROR_IS_FATAL ANY)
if(sections MATCHES "[^\n]*((INIT|FINI)_ARRAY| \\.[cd]tors)[^\n]*")
  message(FATAL_ERROR "${OBJECT} would run code on a CPU that ggml only probes: ${CMAKE_MATCH_0}")
endif()

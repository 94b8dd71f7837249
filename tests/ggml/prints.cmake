# Fails unless COMMAND succeeds and its standard error matches PATTERN. CTest alone checks only one.
execute_process(COMMAND ${COMMAND} OUTPUT_VARIABLE output ERROR_VARIABLE errors RESULT_VARIABLE status)
if(NOT status EQUAL 0 OR NOT errors MATCHES "${PATTERN}")
  message(FATAL_ERROR "${output}\n${errors}\nThe status is ${status}; expected 0 and a match of ${PATTERN}")
endif()

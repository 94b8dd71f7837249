# The README's C++ is the quick start, which is compiled and run, to the letter.
file(READ "${SOURCE}/README.md" readme)
file(READ "${SOURCE}/examples/quick_start.cc" example)
string(REPLACE "```cpp\n${example}```" "" rest "${readme}")
if(rest STREQUAL readme)
  message(FATAL_ERROR "README.md must show examples/quick_start.cc as it is")
endif()

# The lines on the first screen come from it.
string(REPLACE ";" "@" example "${example}")
string(REPLACE ";" "@" rest "${rest}")
string(REGEX MATCH "```cpp\n([^`]*)```" excerpt "${rest}")
string(REPLACE "\n" ";" lines "${CMAKE_MATCH_1}")
foreach(line IN LISTS lines)
  string(FIND "${example}" "${line}" place)
  if(place EQUAL -1)
    message(FATAL_ERROR "README.md has a line that examples/quick_start.cc has not: ${line}")
  endif()
endforeach()

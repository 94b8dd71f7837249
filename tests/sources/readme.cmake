# The README's C++ is the quick start, which is compiled and run, to the letter.
file(READ "${SOURCE}/README.md" readme)
file(READ "${SOURCE}/examples/quick_start.cc" example)
string(REPLACE "```cpp\n${example}```" "" rest "${readme}")
if(rest STREQUAL readme OR rest MATCHES "```cpp")
  message(FATAL_ERROR "README.md must show examples/quick_start.cc as it is, and no other block of C++")
endif()

add_library(flashway_peer MODULE flashway_peer.cc peer.cc)
target_link_libraries(flashway_peer PRIVATE flashway::compiled)

# ./run peers installs oneDNN here.
set(FLASHWAY_ONEDNN "" CACHE PATH "The prefix of the oneDNN to time beside flashway")
if(EXISTS "${FLASHWAY_ONEDNN}")
  add_library(onednn_peer MODULE EXCLUDE_FROM_ALL onednn_peer.cc peer.cc)
  target_include_directories(onednn_peer SYSTEM PRIVATE "${FLASHWAY_ONEDNN}/include")
  target_link_libraries(onednn_peer PRIVATE "${FLASHWAY_ONEDNN}/lib/libdnnl.so")
endif()

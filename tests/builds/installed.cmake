# Installs this build, and uses it from C and C++17, through CMake and through pkg-config.
include("${CMAKE_CURRENT_LIST_DIR}/temporary.cmake")

run("${CMAKE_COMMAND}" --install "${BUILD}" --prefix "${work}/before")
file(RENAME "${work}/before" "${work}/prefix")
file(GLOB_RECURSE library "${work}/prefix/libflashway_c.so")
cmake_path(GET library PARENT_PATH library_dir)
execute_process(COMMAND "${NM}" --dynamic --defined-only "${library}" OUTPUT_VARIABLE symbols)
string(REGEX REPLACE "[0-9a-f]+ T flashway_[a-z_]+\n" "" others "${symbols}")
if(NOT symbols OR others)
  message(FATAL_ERROR "flashway::c must export its C functions alone, but has:\n${others}")
endif()

file(COPY engine DESTINATION "${work}")
file(COPY "${SOURCE}/examples/from_c.c" DESTINATION "${work}/engine")
run("${CMAKE_COMMAND}" -S engine -B build "-DCMAKE_PREFIX_PATH=${work}/prefix"
  -DCMAKE_DISABLE_FIND_PACKAGE_hwy=ON --no-warn-unused-cli)
run("${CMAKE_COMMAND}" --build build)
run(build/engine)
run(build/from_c)

set(ENV{PKG_CONFIG_PATH}
  "${library_dir}/pkgconfig:${work}/prefix/share/pkgconfig:${hwy_DIR}/../../pkgconfig:${Eigen3_DIR}/../../pkgconfig")
run(sh -c "cc engine/from_c.c $ENV{LDFLAGS} $(pkg-config --cflags --libs flashway-c) -Wl,-rpath,${library_dir} && ./a.out")
run(sh -c "${COMPILER} -std=c++20 -fsyntax-only ${SOURCE}/examples/quick_start.cc $(pkg-config --cflags flashway)")
file(REMOVE_RECURSE "${work}")

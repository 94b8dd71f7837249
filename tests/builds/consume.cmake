# In a temporary folder, builds a library on flashway and runs a program on that. WAY is install, archive or git.
include("${CMAKE_CURRENT_LIST_DIR}/temporary.cmake")

# Shows that nothing but Highway and Eigen is needed.
set(settings --no-warn-unused-cli "-DCMAKE_CXX_COMPILER=${COMPILER}" "-Dhwy_DIR=${hwy_DIR}"
  "-DEigen3_DIR=${Eigen3_DIR}" -DCMAKE_DISABLE_FIND_PACKAGE_GTest=ON
  -DCMAKE_DISABLE_FIND_PACKAGE_benchmark=ON "-DCMAKE_PREFIX_PATH=${work}/flashway-${VERSION}")

if(LINK STREQUAL "flashway::kernels")
  list(APPEND settings -DFLASHWAY_EIGEN=OFF -DCMAKE_DISABLE_FIND_PACKAGE_Eigen3=ON)
endif()

if(WAY STREQUAL "git")
  file(COPY "${SOURCE}/CMakeLists.txt" "${SOURCE}/cmake" "${SOURCE}/LICENSE"
    "${SOURCE}/include" DESTINATION "${work}/origin")
  run(git init --quiet --initial-branch=main origin)
  run(git -C origin add .)
  run(git -C origin -c user.name=test -c user.email=test@example.invalid -c commit.gpgsign=false
    commit --quiet --message=test)
  list(APPEND settings "-DGIT_URL=file://${work}/origin")
else()
  run("${CMAKE_COMMAND}" -S "${SOURCE}" -B package -DBUILD_TESTING=OFF ${settings})
  if(WAY STREQUAL "install")
    run("${CMAKE_COMMAND}" --install package --prefix "${work}/flashway-${VERSION}")
  else()
    run("${CMAKE_COMMAND}" --build package --target package)
    run("${CMAKE_COMMAND}" -E tar xf "package/flashway-${VERSION}.tar.gz")
  endif()
  file(REMOVE_RECURSE "${work}/package")
endif()

file(COPY library consumer DESTINATION "${work}")
file(COPY check_attention.h DESTINATION "${work}/library")
run("${CMAKE_COMMAND}" -S library -B model "-DLINK=${LINK}" "-DCMAKE_CXX_FLAGS=${FLAGS}" ${settings})
run("${CMAKE_COMMAND}" --build model)
run("${CMAKE_COMMAND}" --install model --prefix "${work}/flashway-${VERSION}")
file(REMOVE_RECURSE "${work}/model" "${work}/origin")
run("${CMAKE_COMMAND}" -S consumer -B build ${settings})
run("${CMAKE_COMMAND}" --build build)
run(build/consumer)
file(REMOVE_RECURSE "${work}")

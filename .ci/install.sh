# How ./run gets its tools and libraries. All but Debian's packages go into .deps/.
# shellcheck shell=bash
: "${root:?must name the checkout}"

fail() {
  echo "run: $*" >&2
  exit 1
}

have() { command -v "$1" >/dev/null; }

# Holds a lock until the subshell ends, because .ci/run's steps install side by side. lock NAME
lock() {
  mkdir -p "$root/.deps"
  exec 9>"$root/.deps/$1.lock"
  if have flock; then flock 9; fi
}

# Whether .deps/NAME was made from this recipe. is_made NAME RECIPE
is_made() { [[ -f $root/.deps/$1/.recipe && $(<"$root/.deps/$1/.recipe") == "$2" ]]; }

# conda_environment NAME PACKAGE...
conda_environment() (
  lock conda
  is_made "$1" "${*:2}" && return
  local tool
  for tool in micromamba mamba conda; do
    have "$tool" || continue
    echo "installing from conda-forge into .deps/$1: ${*:2}" >&2
    rm -rf "$root/.deps/$1"
    "$tool" create --quiet --yes --prefix "$root/.deps/$1" --override-channels \
      --channel conda-forge "${@:2}" >&2
    echo "${*:2}" >"$root/.deps/$1/.recipe"
    return
  done
  fail "install micromamba, mamba or conda, so that this script can fetch: ${*:2}"
)

# python_environment NAME REQUIREMENTS_FILE
python_environment() (
  lock "$1"
  is_made "$1" "$(<"$2")" && return
  echo "installing Python packages into .deps/$1" >&2
  python3 -m venv --clear "$root/.deps/$1"
  "$root/.deps/$1/bin/pip" install --quiet --disable-pip-version-check --no-compile \
    --requirement "$2" >&2
  cp "$2" "$root/.deps/$1/.recipe"
)

# A folder for PYTHONPATH with just these packages, which then hide an environment's own.
# python_overlay NAME REQUIREMENTS_FILE PYTHON
python_overlay() (
  lock "$1"
  is_made "$1" "$(<"$2")" && return
  echo "installing Python packages into .deps/$1" >&2
  rm -rf "$root/.deps/$1"
  "$3" -m pip install --quiet --disable-pip-version-check --no-compile --no-deps \
    --target "$root/.deps/$1" --requirement "$2" >&2
  cp "$2" "$root/.deps/$1/.recipe"
)

# Unpacks the source package that a requirements file pins. python_source NAME REQUIREMENTS_FILE
python_source() (
  lock "$1"
  is_made "$1" "$(<"$2")" && return
  echo "unpacking a source package into .deps/$1" >&2
  rm -rf "$root/.deps/$1"
  python3 -m pip download --quiet --disable-pip-version-check --no-deps --require-hashes \
    --no-binary "$(sed -n 's/==.*//p' "$2")" --dest "$root/.deps/$1" --requirement "$2" >&2
  tar --extract --strip-components 1 --directory "$root/.deps/$1" --file "$root/.deps/$1"/*.tar.gz
  cp "$2" "$root/.deps/$1/.recipe"
)

# Installs the packages unless the command or file is there. need_debian_packages WHAT PACKAGE...
need_debian_packages() (
  lock apt
  if have "$1" || [[ -e $1 ]]; then return; fi
  have apt-get || fail "$1 is missing; install what Debian calls ${*:2}"
  local as_root=()
  ((EUID == 0)) || as_root=(sudo)
  echo "installing with apt-get: ${*:2}" >&2
  "${as_root[@]}" apt-get update -qq
  "${as_root[@]}" env DEBIAN_FRONTEND=noninteractive apt-get install -qq --yes \
    --no-install-recommends "${@:2}" >/dev/null
)

need_clang_runtimes() {
  need_debian_packages clang++ clang
  local version
  version=$(clang++ -dumpversion)
  need_debian_packages "$(clang++ -print-resource-dir)/lib/linux/libclang_rt.asan-$(uname -m).a" \
    "libclang-rt-${version%%.*}-dev"
}

have_conda() { have micromamba || have mamba || have conda; }

# Whether CMake finds all of environment.yml, and new enough, without help.
system_has_libraries() {
  local probe status=0
  probe=$(mktemp -d)
  cmake -S "$root" -B "$probe" -DFLASHWAY_FETCH=OFF \
    -DCMAKE_REQUIRE_FIND_PACKAGE_{hwy,benchmark,CLI11,nlohmann_json}=ON &>/dev/null || status=$?
  rm -rf "$probe"
  return "$status"
}

# Sets `libraries` to a conda prefix with Highway, Eigen and the rest. It is empty if the system has
# them, or if there is no conda, and then CMake fetches what is missing.
find_libraries() {
  [[ -z ${libraries+set} ]] || return 0
  have cmake || fail "install CMake 3.21 or later, and g++ 12 or clang 14 or later"
  libraries=
  if [[ -d $root/.deps/build ]] || { have_conda && ! system_has_libraries; }; then
    local packages
    read -rd '' -a packages < <(sed -n '/^dependencies:/,$s/^ *- //p' "$root/environment.yml") || :
    conda_environment build "${packages[@]}"
    libraries=$root/.deps/build
  fi
}

# Leaves no file if the mirror lacks it. download_from_mirror PATH SHA256 FILE
download_from_mirror() (
  lock archives
  if [[ -f $3 ]] || ! have apt-get; then return; fi
  local mirror
  # shellcheck disable=SC2016 # That is apt's own variable.
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep -vm1 security) || :
  mkdir -p "${3%/*}"
  /usr/lib/apt/apt-helper download-file "${mirror}pool/main/$1" "$3" "SHA256:$2" &>/dev/null ||
    rm -f "$3"*
)

# For a build that needs a library's source, Debian's mirror has upstream's archive and is reachable
# where upstream may not be. Without it, CMake downloads its own. use_debian_source NAME PATH SHA256
use_debian_source() {
  local variable=FLASHWAY_$1_ARCHIVE archive=$root/.deps/archives/${2##*/}
  [[ -z ${!variable:-} ]] || return 0
  download_from_mirror "$2" "$3" "$archive"
  [[ ! -f $archive ]] || export "$variable=$archive"
}

use_highway_source() {
  use_debian_source HIGHWAY h/highway/highway_1.2.0.orig.tar.gz \
    7e0be78b8318e8bdbf6fa545d2ecb4c90f947df03f7aadc42c1967f019e63343
}

use_eigen_source() {
  use_debian_source EIGEN e/eigen3/eigen3_3.4.0.orig.tar.bz2 \
    b4c198460eba6f28d34894e3a5710998818515104d6e74e5cc331ce31e46e626
}

use_googletest_source() {
  use_debian_source GOOGLETEST g/googletest/googletest_1.12.1.orig.tar.gz \
    81964fe578e9bd7c94dfdb09c8e4d6e6759e19967e397dbea48d1c10e45d0df2
}

# Bochs in .deps/bochs, Debian's Linux in .deps/linux, and what tests/amx/on_bochs.sh boots that with.
install_amx_emulator() (
  need_debian_packages /usr/lib/ISOLINUX/isolinux.bin isolinux
  need_debian_packages /usr/lib/syslinux/modules/bios/ldlinux.c32 syslinux-common
  need_debian_packages /usr/share/bochs/BIOS-bochs-latest bochsbios
  need_debian_packages /usr/share/vgabios/vgabios.bin vgabios
  need_debian_packages /usr/share/doc/busybox-static busybox-static
  need_debian_packages genisoimage genisoimage
  lock bochs
  if [[ ! -f $root/.deps/linux/vmlinuz ]]; then
    mkdir -p "$root/.deps/linux"
    cd "$root/.deps/linux" || exit
    apt-get download -qq "$(apt-cache depends linux-image-cloud-amd64 | sed -n 's/ *Depends: //p')"
    dpkg --extract ./*.deb .
    mv boot/vmlinuz-* vmlinuz
  fi
  local recipe=$root/tests/amx/build_bochs.sh archive=$root/.deps/archives/bochs_3.0+dfsg.orig.tar.xz
  is_made bochs "$(<"$recipe")" && return
  download_from_mirror "b/bochs/${archive##*/}" \
    78f6c73d4a6472d5130a87ab9dc306d02c7c71ed8e25b3a8ef642e2a7acd282b "$archive"
  [[ -f $archive ]] || fail "Debian's mirror has no ${archive##*/}"
  echo "building Bochs in .deps/bochs" >&2
  rm -rf "$root/.deps/bochs"
  mkdir "$root/.deps/bochs"
  tar --extract --strip-components 1 --directory "$root/.deps/bochs" --file "$archive"
  "$recipe" "$root/.deps/bochs" &>"$root/.deps/bochs/build.log" || fail "see .deps/bochs/build.log"
  cp "$recipe" "$root/.deps/bochs/.recipe"
)

# Sets `cuda` to the folder of a CUDA 13 toolkit, and `cudnn` to those of cuDNN and its frontend.
# shellcheck disable=SC2034 # ./run reads them.
use_cuda() {
  cuda=${CUDA_HOME:-/usr/local/cuda}
  if ! "$cuda/bin/nvcc" --version 2>/dev/null | grep -q 'release 13'; then
    conda_environment cuda cuda-version=13 cuda-{nvcc-impl,cudart-dev,nvrtc-dev,driver-dev} libcublas
    cuda=$root/.deps/cuda
  fi
  python_overlay cudnn "$root/tests/cuda/requirements.txt" python3
  cudnn="$root/.deps/cudnn;$root/.deps/cudnn/nvidia/cudnn"
}

can_build_manylinux() { [[ $(uname) == Linux ]] && have_conda; }

# A compiler for glibc 2.28, the oldest Python that the wheel serves, and its build tools. The kernels
# are tuned with g++ 12.
install_manylinux_tools() {
  can_build_manylinux || fail "a manylinux wheel needs Linux, and micromamba, mamba or conda." \
    "For this machine alone: python3 -m pip wheel --no-deps $root"
  local platform
  case $(uname -m) in
    x86_64) platform=linux-64 ;;
    aarch64) platform=linux-aarch64 ;;
    *) fail "flashway runs on x86_64 and aarch64, not on $(uname -m)" ;;
  esac
  conda_environment wheel "gxx_impl_$platform=12" "sysroot_$platform=2.28" python=3.10 \
    'python-build>=1.6' auditwheel patchelf
}

# For a compiler that cannot link this system's libraries: builds Highway and GoogleTest, and takes
# the usual Eigen, which is only headers. configure_from_sources PRESET [CMAKE FLAG...]
configure_from_sources() {
  use_highway_source
  use_googletest_source
  configure release
  local eigen
  eigen=$(sed -n 's/^Eigen3_DIR:[A-Z]*=//p' "$root/build/release/CMakeCache.txt")
  libraries='' configure "$1" "-DEigen3_DIR=$eigen" \
    "-DCMAKE_FIND_ROOT_PATH=$root/build/$1" -DCMAKE_FIND_ROOT_PATH_MODE_PACKAGE=ONLY \
    -DCMAKE_DISABLE_FIND_PACKAGE_{benchmark,CLI11,nlohmann_json,OpenMP}=ON "${@:2}"
}

#!/usr/bin/env bash
# Compiles one_forward.cc against this checkout and against release 0.2.0, in turns, and fails if it
# takes more than two thirds as long. usage: compare.sh [COMPILER FLAG...]
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
release=a30f411
rounds=5

old=$(mktemp -d)
trap 'rm -rf "$old"' EXIT
git -C "$root" archive "$release" include | tar --extract --directory "$old"

# milliseconds CHECKOUT [COMPILER FLAG...]
milliseconds() {
  local TIMEFORMAT='%3U %3S' user system
  read -r user system < <({ time "${CXX:-g++}" -std=c++20 -O2 -I "$1/include" "${@:2}" -c \
    -o /dev/null "$root/bench/compile/one_forward.cc" 2>&3 || echo; } 3>&2 2>&1)
  [[ -n $system ]] || return 1
  echo $((10#${user//[.,]/} + 10#${system//[.,]/}))
}

befores=() nows=()
for ((round = 1; round <= rounds; ++round)); do
  befores+=("$(milliseconds "$old" "$@")")
  nows+=("$(milliseconds "$root" "$@")")
  echo "round $round: ${befores[-1]} ms in 0.2.0, and ${nows[-1]} ms now"
done

median() { printf '%s\n' "$@" | sort -n | sed -n "$((($# + 1) / 2))p"; }
before=$(median "${befores[@]}") now=$(median "${nows[@]}")
echo "medians: $before ms and $now ms, which is $((100 * now / before))%; the most allowed is 66%"
((3 * now <= 2 * before))

// Eigen, for the reference. g++ 12 takes its own AVX-512 intrinsics for uninitialised when Eigen's
// products and sums inline them (its bug 105593).
#pragma once

#pragma GCC diagnostic push
#ifndef __clang__
#pragma GCC diagnostic ignored "-Wuninitialized"
#pragma GCC diagnostic ignored "-Wmaybe-uninitialized"
#endif
#include <Eigen/Core>
#pragma GCC diagnostic pop

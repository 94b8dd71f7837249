# What ./run installs into .deps/build if there is a conda, and the system's packages will not do.
name: flashway
channels:
  - conda-forge
  - nodefaults
dependencies:
  - libhwy>=1.2,<1.5
  - eigen>=3.4,<6
  # For the tests, benchmarks and examples only.
  - gtest
  - benchmark
  - cli11
  - nlohmann_json

name: CI

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  check:
    strategy:
      fail-fast: false
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      # Ubuntu 24.04's Highway is too old, so ./run takes the libraries from conda-forge, as it does
      # the linters. It installs the rest itself, with pip and sudo apt-get.
      - uses: mamba-org/setup-micromamba@v2
        with:
          init-shell: none
          micromamba-binary-path: ${{ runner.temp }}/bin/micromamba
      - name: Put micromamba on the path
        run: echo "$RUNNER_TEMP/bin" >>"$GITHUB_PATH"
      - name: Make room for PyTorch and the CUDA libraries that come with it
        run: sudo rm -rf /usr/local/lib/android /usr/share/dotnet
      - run: .ci/run

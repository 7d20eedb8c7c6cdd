name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: test-${{ github.ref }}
  cancel-in-progress: true

defaults:
  run:
    shell: bash

jobs:
  # Real CPUs. `require` is what each runner always has: a fallback to less fails the job.
  native:
    name: ${{ matrix.os }}, Python ${{ matrix.python }}
    runs-on: ${{ matrix.os }}
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.10", require: "avx,avx2" }
          - { os: ubuntu-24.04, python: "3.15", require: "avx,avx2" }
          - { os: ubuntu-24.04-arm, python: "3.13", require: "neon,neon_dotprod,neon_i8mm" }
          - { os: macos-15, python: "3.13", require: "neon,neon_dotprod" }
          - { os: macos-15-intel, python: "3.13", require: "avx,avx2" }
          - { os: windows-2025, python: "3.13", require: "avx,avx2" }
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: pip install -e ".[test]"
      - run: pyquant info
      - run: pyquant verify --require ${{ matrix.require }} --markdown "$GITHUB_STEP_SUMMARY"
      - run: pytest

  free-threaded:
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.14t"
      - run: pip install .
      - run: python tools/check_install.py

  # The steps of .ci/run, on the system that it is written for.
  checks:
    name: ${{ matrix.steps }}
    runs-on: ubuntu-24.04
    container: debian:12
    timeout-minutes: 40
    strategy:
      fail-fast: false
      matrix:
        steps:
          - tests lint other_systems installs
          - emulated_arm emulated_power emulated_x86
          - sanitizers faults
    steps:
      - name: Install git, without which the checkout is not a repository
        run: apt-get update && apt-get install --yes --no-install-recommends ca-certificates git
      - uses: actions/checkout@v5
      - run: git config --global --add safe.directory '*'
      - run: .ci/run ${{ matrix.steps }}

  # Runners have AVX-512 and AVX-VNNI only by chance. SIMDe comes through the runner's own conda.
  simde:
    name: AVX-512 and AVX-VNNI over SIMDe
    runs-on: ubuntu-24.04
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install "setuptools>=77" cffi numpy rich
      - run: PATH=$PATH:$CONDA/bin python tools/emulate.py avx512 avx-vnni

  workflows:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v5
      - uses: docker://rhysd/actionlint:1.7.12

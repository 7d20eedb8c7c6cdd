name: bench

on:
  push:
    branches: [main]
    paths: ["csrc/**", setup.py]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  # Every kernel on every ISA that the runner has. Shared runners are noisy, so no figure fails the job.
  bench:
    runs-on: ${{ matrix.os }}
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2025]
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pip install ".[plot]"
      - run: pyquant bench --json --plot kernels.png > kernels.json
        shell: bash
      - uses: actions/upload-artifact@v6
        with:
          name: bench-${{ matrix.os }}
          path: kernels.*

# Builds and tests the files of a release, and keeps them as the run's artifacts. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    runs-on: ${{ matrix.system }}
    timeout-minutes: 90
    strategy:
      fail-fast: false
      matrix:
        system: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, windows-2025]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - if: runner.os == 'Windows'
        id: msys2
        uses: msys2/setup-msys2@v2
        with:
          msystem: UCRT64
          pacboy: gcc:p fmt:p zlib:p
      - if: runner.os == 'Windows'
        name: Use MinGW-w64
        shell: bash
        env:
          MINGW: ${{ steps.msys2.outputs.msys2-location }}\ucrt64
        run: |
          printf '%s\\bin\n' "$MINGW" >> "$GITHUB_PATH"
          printf 'CMAKE_PREFIX_PATH=%s\n' "$MINGW" >> "$GITHUB_ENV"
      # pyproject.toml has the settings, and names the test that each wheel has to pass.
      - run: python scripts/pip_install.py release
      - run: python -m cibuildwheel --output-dir dist
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.system }}
          path: dist/*.whl

  commands:
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
      - uses: mamba-org/setup-micromamba@v2
      - run: sudo apt-get update -qq && sudo apt-get install -y -qq libz-mingw-w64-dev
      - run: make dist-source dist-x86_64 dist-aarch64 dist-windows
      - uses: actions/upload-artifact@v4
        with:
          name: commands-and-source
          path: dist/*

name: Wheels

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  wheels:
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15, macos-15-intel, windows-2022]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v4
      - name: Install MinGW, with the C runtime that Python uses
        if: runner.os == 'Windows'
        run: |
          C:\msys64\usr\bin\pacman.exe --sync --refresh --noconfirm mingw-w64-ucrt-x86_64-gcc
          Add-Content $env:GITHUB_PATH C:\msys64\ucrt64\bin
      - run: pipx run "cibuildwheel~=4.4" --config-file wheels/cibuildwheel.toml
      - uses: actions/upload-artifact@v4
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl

  sdist:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4
      - run: pipx run build --sdist
      - uses: actions/upload-artifact@v4
        with:
          name: sdist
          path: dist/*.tar.gz

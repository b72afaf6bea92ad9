#!/bin/sh
# GoogleTest is the one thing that the tests need and PyPI lacks. Installs the distribution's package when
# run as root, and otherwise prints the command that does.
set -eu

if [ -n "${GTest_ROOT:-}" ] || echo '#include <gmock/gmock.h>' | ${CXX:-c++} -E -x c++ - >/dev/null 2>&1; then
  exit 0
fi

if command -v apt-get >/dev/null; then
  install='apt-get update && apt-get install -y libgtest-dev libgmock-dev'
elif command -v dnf >/dev/null; then
  install='dnf install -y gtest-devel gmock-devel'
elif command -v pacman >/dev/null; then
  install='pacman -S --noconfirm gtest'
else
  echo 'The C++ tests need GoogleTest and GoogleMock. Install them, or set GTest_ROOT to their prefix.' >&2
  exit 1
fi

if [ "$(id -u)" -ne 0 ]; then
  printf '%s\n' 'The C++ tests need GoogleTest. Set GTest_ROOT to its prefix, or install it:' \
    "  sudo sh -c '$install'" >&2
  exit 1
fi
echo "Installing GoogleTest: $install"
sh -c "$install"

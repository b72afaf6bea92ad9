# Zig's Clang, which carries the headers of macOS, for Apple's processors.

set(CMAKE_SYSTEM_NAME Darwin)
set(CMAKE_SYSTEM_PROCESSOR arm64)
set(CMAKE_CXX_COMPILER python-zig c++ -target aarch64-macos.14.0)
set(CMAKE_TRY_COMPILE_TARGET_TYPE STATIC_LIBRARY)
set(CMAKE_CXX_CREATE_STATIC_LIBRARY "python-zig ar qcs --format=darwin <TARGET> <OBJECTS>")
set(CMAKE_INSTALL_NAME_TOOL true)  # CMake insists on one, though nothing is installed.
set(ZLIB_USE_STATIC_LIBS ON)
# The simulator leaves `override` off the methods that older versions of PyTorch lack. Zig would add debugging
# information and checks, which only slow the compilation.
set(CMAKE_CXX_FLAGS_INIT "-Wno-inconsistent-missing-override -g0 -fno-sanitize=undefined")

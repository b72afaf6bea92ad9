# Sets `ferry_os_sources` to this system's files in src/os. FERRY_PORTABLE_OS changes only that list, so switching it
# in an existing build folder recompiles nothing else.

option(FERRY_PORTABLE_OS "Use only portable POSIX calls, as on a system that has no file of its own in src/os" OFF)

# The code relies on std::filesystem::path taking and giving UTF-8, as older GCCs and Visual Studio do not.
if(WIN32 AND (NOT MINGW OR CMAKE_CXX_COMPILER_VERSION VERSION_LESS 14))
  message(FATAL_ERROR "On Windows, tensorferry compiles only with MinGW-w64's GCC 14 or later. "
    "Install a wheel, or build in MSYS2 as docs/install.md describes.")
endif()

set(posix posix.cpp posix_fork.cpp posix_output.cpp posix_shared_output.cpp)
if(WIN32)
  set(ferry_os_sources windows_files.cpp windows_memory.cpp windows_output.cpp windows_process.cpp)
elseif(CMAKE_SYSTEM_NAME STREQUAL "Linux" AND NOT FERRY_PORTABLE_OS)
  set(ferry_os_sources ${posix} linux.cpp)
elseif(APPLE AND NOT FERRY_PORTABLE_OS)
  set(ferry_os_sources ${posix} posix_fallbacks.cpp macos.cpp)
else()
  set(ferry_os_sources ${posix} posix_fallbacks.cpp portable.cpp)
endif()
list(APPEND ferry_os_sources common.cpp)
list(TRANSFORM ferry_os_sources PREPEND "${PROJECT_SOURCE_DIR}/src/os/")

if(FERRY_BUILD_TESTS AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # This target is never built. It gives clang-tidy a compile command for the portable implementation.
  add_library(ferry_unused_os OBJECT EXCLUDE_FROM_ALL src/os/portable.cpp src/os/posix_fallbacks.cpp)
  target_compile_features(ferry_unused_os PRIVATE cxx_std_20)
  target_include_directories(ferry_unused_os PRIVATE include)
  ferry_own_target(ferry_unused_os)
endif()

# Chooses between the two implementations in src/os. The choice changes only the list of sources, so
# switching it in an existing build folder recompiles nothing else.

option(FERRY_PORTABLE_OS "Use only portable POSIX calls, as every system but Linux does" OFF)

if(FERRY_PORTABLE_OS OR NOT CMAKE_SYSTEM_NAME STREQUAL "Linux")
  set(ferry_unused_os_source "${PROJECT_SOURCE_DIR}/src/os/linux.cpp")
else()
  set(ferry_unused_os_source "${PROJECT_SOURCE_DIR}/src/os/portable.cpp")
endif()

if(FERRY_BUILD_TESTS AND CMAKE_SYSTEM_NAME STREQUAL "Linux")
  # This target is never built. It gives clang-tidy a compile command for the other implementation.
  add_library(ferry_unused_os OBJECT EXCLUDE_FROM_ALL "${ferry_unused_os_source}")
  target_compile_features(ferry_unused_os PRIVATE cxx_std_20)
  target_include_directories(ferry_unused_os PRIVATE include)
  ferry_own_target(ferry_unused_os)
endif()

# conda-forge's GCC with the C library of 2018 (glibc 2.28), for FERRY_PROCESSOR: x86_64 or aarch64. The C++ library
# is linked in, since hosts of that age have too old a one.

list(APPEND CMAKE_TRY_COMPILE_PLATFORM_VARIABLES FERRY_PROCESSOR)
if(NOT FERRY_PROCESSOR STREQUAL CMAKE_HOST_SYSTEM_PROCESSOR)
  set(CMAKE_SYSTEM_NAME Linux)
  set(CMAKE_SYSTEM_PROCESSOR ${FERRY_PROCESSOR})
endif()
set(CMAKE_CXX_COMPILER ${FERRY_PROCESSOR}-conda-linux-gnu-g++)
set(CMAKE_C_COMPILER ${FERRY_PROCESSOR}-conda-linux-gnu-gcc)
set(CMAKE_CXX_FLAGS_INIT -Wno-psabi)
set(CMAKE_EXE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc")
set(CMAKE_MODULE_LINKER_FLAGS_INIT "-static-libstdc++ -static-libgcc -Wl,--exclude-libs,ALL")

if(FERRY_STATIC)
  # The C++ library refers to the thread functions weakly, so a static link would leave some of them out.
  set(CMAKE_EXE_LINKER_FLAGS_INIT "-static -Wl,--whole-archive -lpthread -Wl,--no-whole-archive")
  set(ZLIB_USE_STATIC_LIBS ON)
endif()

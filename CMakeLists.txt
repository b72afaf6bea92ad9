cmake_minimum_required(VERSION 3.22)
project(tensorferry VERSION 0.2.0 LANGUAGES CXX)

option(FERRY_BUILD_TESTS "Build the C++ tests, which need GoogleTest" OFF)
option(FERRY_BUILD_FUZZER "Build the fuzzer, which needs Clang" OFF)
option(FERRY_BUILD_PYTHON "Build the Python extension, which needs nanobind" OFF)
option(FERRY_INSTALL "Install the command, the library and its headers" ${PROJECT_IS_TOP_LEVEL})
set(FERRY_OPTIMIZE "" CACHE STRING "A level such as -O0 that replaces the build type's")

if(PROJECT_IS_TOP_LEVEL AND NOT CMAKE_BUILD_TYPE)
  set(CMAKE_BUILD_TYPE Release CACHE STRING "Build type" FORCE)
endif()

include(cmake/Dependencies.cmake)
include(cmake/OwnTarget.cmake)

# What the project's own translation units compile with. It never reaches an installed target.
add_library(ferry_internal INTERFACE)
target_include_directories(ferry_internal INTERFACE src)
target_link_libraries(ferry_internal INTERFACE fmt::fmt-header-only nlohmann_json::nlohmann_json)
target_compile_options(ferry_internal INTERFACE -Wall -Wextra -Wshadow -Wconversion ${FERRY_OPTIMIZE})

if(MINGW)
  # What is built needs no DLL of the compiler's. GCC cannot align the Windows stack for AVX, so the assembler has
  # to use the unaligned moves.
  target_link_options(ferry_internal INTERFACE -static)
  target_compile_options(ferry_internal INTERFACE -Wa,-muse-unaligned-vector-move,-mbig-obj)
  target_compile_definitions(ferry_internal INTERFACE NOMINMAX WIN32_LEAN_AND_MEAN NOGDI)
endif()

include(cmake/Os.cmake)
include(cmake/HtmlAssets.cmake)
file(GLOB_RECURSE core_sources CONFIGURE_DEPENDS src/*.cpp)
list(FILTER core_sources EXCLUDE REGEX "/src/os/[^/]*$")
add_library(ferry_core STATIC ${core_sources} ${ferry_os_sources} "${ferry_html_assets}")
add_library(tensorferry::core ALIAS ferry_core)
ferry_own_target(ferry_core)
set_target_properties(ferry_core PROPERTIES
  EXPORT_NAME core
  POSITION_INDEPENDENT_CODE ON
  CXX_VISIBILITY_PRESET hidden)
target_compile_features(ferry_core PUBLIC cxx_std_20)
target_include_directories(ferry_core PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}/include>)
target_link_libraries(ferry_core PRIVATE ZLIB::ZLIB Threads::Threads)
# Nearly every unit includes these. clang-tidy runs without them, so a missing #include is still found.
target_precompile_headers(ferry_core PRIVATE <fmt/format.h> <algorithm> <filesystem> <functional> <map> <memory>
  <mutex> <optional> <set> <span> <string> <unordered_map> <unordered_set> <variant> <vector>)

file(GLOB cli_sources CONFIGURE_DEPENDS cli/*.cpp)
list(FILTER cli_sources EXCLUDE REGEX "/main[.]cpp$")
# The extension holds the command too, and runs it when an argument is a URL.
add_library(ferry_command OBJECT ${cli_sources})
ferry_own_target(ferry_command)
set_target_properties(ferry_command PROPERTIES POSITION_INDEPENDENT_CODE ON CXX_VISIBILITY_PRESET hidden)
target_link_libraries(ferry_command PUBLIC ferry_core)
target_compile_definitions(ferry_command PRIVATE FERRY_VERSION="${PROJECT_VERSION}")
add_executable(ferry cli/main.cpp)
target_link_libraries(ferry PRIVATE ferry_command)
ferry_own_target(ferry)
if(MINGW)
  target_link_options(ferry PRIVATE -Wl,--stack,8388608)  # The limits on nesting allow for the stack of Linux.
endif()

include(cmake/tensorferrySim.cmake)
ferry_add_sim("${PROJECT_SOURCE_DIR}/sim" "${PROJECT_SOURCE_DIR}/include")
if(PROJECT_IS_TOP_LEVEL AND TARGET ferry_sim)
  # Only the tests link this build of it, and optimising would take far longer than they do.
  target_compile_options(ferry_sim PRIVATE -O0)
endif()

include(cmake/LibTorchLayer.cmake)

if(FERRY_BUILD_PYTHON)
  include(cmake/PythonModule.cmake)
endif()
if(FERRY_INSTALL)
  include(cmake/Install.cmake)
endif()
if(FERRY_BUILD_TESTS)
  include(cmake/Tests.cmake)
endif()
if(FERRY_BUILD_FUZZER)
  include(cmake/Fuzz.cmake)
endif()

# The libFuzzer program. It needs Clang, and everything compiled with -fsanitize=fuzzer-no-link.

file(GLOB fuzz_sources CONFIGURE_DEPENDS fuzz/*.cpp)
add_executable(ferry_fuzz ${fuzz_sources})
ferry_own_target(ferry_fuzz)
target_include_directories(ferry_fuzz PRIVATE tests/cpp)
target_link_libraries(ferry_fuzz PRIVATE ferry_core)
target_link_options(ferry_fuzz PRIVATE -fsanitize=fuzzer)

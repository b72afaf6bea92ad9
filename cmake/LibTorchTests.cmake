# The tests of tensorferry::torch. Real PyTorch writes their inputs, and judges their outputs.

find_package(Python 3.11 REQUIRED COMPONENTS Interpreter)
set(made "${PROJECT_BINARY_DIR}/made")
set(judge "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tests/libtorch/judge.py")

# Copied out when configuring, since clang-tidy needs them and builds nothing.
file(GLOB manual_pages README.md docs/*.md tests/support/manual.py)
set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${manual_pages})
execute_process(COMMAND_ERROR_IS_FATAL ANY
  COMMAND "${Python_EXECUTABLE}" -I "${PROJECT_SOURCE_DIR}/tests/support/manual.py" "${PROJECT_BINARY_DIR}/copied/manual")

add_executable(ferry_torch_tests tests/libtorch/libtorch_test.cpp)
target_link_libraries(ferry_torch_tests PRIVATE tensorferry::torch tensorferry::sim GTest::gmock)
target_compile_definitions(ferry_torch_tests PRIVATE FERRY_SOURCE="${PROJECT_SOURCE_DIR}" FERRY_MADE="${made}")
# LibTorch is built with NDEBUG, on which the layout of at::RecordFunction depends.
target_compile_definitions(ferry_torch_tests PRIVATE NDEBUG)
target_include_directories(ferry_torch_tests PRIVATE "${PROJECT_BINARY_DIR}/copied")
target_compile_options(ferry_torch_tests PRIVATE -O0 -Wall -Wextra)

add_dependencies(ferry_torch_tests ferry_cuda_test)

add_test(NAME libtorch_inputs COMMAND ${judge} before "${made}")
add_test(NAME libtorch COMMAND ferry_torch_tests --gtest_brief=1)
add_test(NAME libtorch_outputs COMMAND ${judge} after "${made}")
set_tests_properties(libtorch_inputs PROPERTIES FIXTURES_SETUP torch_inputs)
set_tests_properties(libtorch PROPERTIES FIXTURES_REQUIRED torch_inputs FIXTURES_SETUP torch_outputs)
set_tests_properties(libtorch_outputs PROPERTIES FIXTURES_REQUIRED torch_outputs)

# Never built: it gives clang-tidy a compile command for the example, which `make demo-libtorch` runs.
add_library(ferry_torch_example OBJECT EXCLUDE_FROM_ALL examples/libtorch/fine_tune.cpp)
target_link_libraries(ferry_torch_example PRIVATE tensorferry::torch)

# The core's builder links no PyTorch, but only PyTorch can judge the files that it made.
add_test(NAME built_files COMMAND "${Python_EXECUTABLE}" "${PROJECT_SOURCE_DIR}/tests/cpp/judge.py")
set_tests_properties(built_files PROPERTIES FIXTURES_REQUIRED built_files)

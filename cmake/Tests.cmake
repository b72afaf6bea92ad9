enable_testing()
find_package(GTest REQUIRED)

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*_test.cpp)
add_executable(ferry_tests ${test_sources})
ferry_own_target(ferry_tests)
target_link_libraries(ferry_tests PRIVATE ferry_core ZLIB::ZLIB GTest::gmock GTest::gtest_main)
target_compile_definitions(ferry_tests PRIVATE FERRY_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures")
# Optimising the tests' own code takes far longer than it saves.
target_compile_options(ferry_tests PRIVATE -O0)
add_test(NAME unit COMMAND ferry_tests --gtest_brief=1)

# Installs the library, then builds and runs the example as a project of its own that cannot find fmt.
set(prefix "${PROJECT_BINARY_DIR}/package/prefix")
add_test(NAME package_installs
  COMMAND "${CMAKE_COMMAND}" --install . --component development --prefix "${prefix}")
add_test(NAME package_serves_a_program
  COMMAND "${CMAKE_CTEST_COMMAND}"
    --build-and-test "${PROJECT_SOURCE_DIR}/examples/cpp" package/example
    --build-generator "${CMAKE_GENERATOR}"
    --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
    --build-options
      "-DCMAKE_PREFIX_PATH=${prefix}"
      "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
      "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
      "-DZLIB_INCLUDE_DIR=${ZLIB_INCLUDE_DIR}"
      "-DZLIB_LIBRARY=${ZLIB_LIBRARY_RELEASE}"
      -DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON
      -DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON
    --test-command to_cpu "${PROJECT_SOURCE_DIR}/examples/model.ckpt" on_cpu.ckpt)
set_tests_properties(package_installs PROPERTIES FIXTURES_SETUP package)
set_tests_properties(package_serves_a_program PROPERTIES
  FIXTURES_REQUIRED package
  PASS_REGULAR_EXPRESSION "tensors from cuda:3 to cpu.*wrote on_cpu.ckpt")

# Never built: it gives clang-tidy a compile command for the example.
add_library(ferry_example OBJECT EXCLUDE_FROM_ALL examples/cpp/to_cpu.cpp)
target_link_libraries(ferry_example PRIVATE tensorferry::core)

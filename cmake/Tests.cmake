enable_testing()
set(FERRY_GOOGLETEST_SOURCE "" CACHE PATH "GoogleTest's source, for a processor that has no compiled one")
if(FERRY_GOOGLETEST_SOURCE)
  add_subdirectory("${FERRY_GOOGLETEST_SOURCE}" googletest EXCLUDE_FROM_ALL)
  target_compile_options(gtest PRIVATE -O0)
  target_compile_options(gmock PRIVATE -O0)
else()
  find_package(GTest REQUIRED)
endif()

file(GLOB test_sources CONFIGURE_DEPENDS tests/cpp/*_test.cpp)
add_executable(ferry_tests ${test_sources})
ferry_own_target(ferry_tests)
target_link_libraries(ferry_tests PRIVATE ferry_core ZLIB::ZLIB GTest::gmock GTest::gtest_main)
target_compile_definitions(ferry_tests PRIVATE FERRY_FIXTURES="${PROJECT_SOURCE_DIR}/tests/fixtures"
  FERRY_EXAMPLE="${PROJECT_SOURCE_DIR}/examples/model.ckpt" FERRY_BUILT="${PROJECT_BINARY_DIR}/built.pt")
# Optimising the tests' own code takes far longer than it saves.
target_compile_options(ferry_tests PRIVATE -O0)
add_test(NAME unit COMMAND ferry_tests --gtest_brief=1)
set_tests_properties(unit PROPERTIES FIXTURES_SETUP built_files)

# Never built: it gives clang-tidy a compile command for what tests/faults compiles itself.
add_library(ferry_inject OBJECT EXCLUDE_FROM_ALL tests/faults/inject.cpp)
target_compile_features(ferry_inject PRIVATE cxx_std_20)
set_target_properties(ferry_inject PROPERTIES UNITY_BUILD OFF)  # So that the .clang-tidy beside it applies.

set(prefix "${PROJECT_BINARY_DIR}/package/prefix")
add_test(NAME package_installs
  COMMAND "${CMAKE_COMMAND}" --install . --component development --prefix "${prefix}")
set_tests_properties(package_installs PROPERTIES FIXTURES_SETUP package)

# Builds examples/FOLDER against the installed package, as a project of its own that cannot find fmt, and runs
# the command that follows `expected`.
function(ferry_test_example name folder expected)
  add_test(NAME ${name}
    COMMAND "${CMAKE_CTEST_COMMAND}"
      --build-and-test "${PROJECT_SOURCE_DIR}/examples/${folder}" package/${folder}
      --build-generator "${CMAKE_GENERATOR}"
      --build-makeprogram "${CMAKE_MAKE_PROGRAM}"
      --build-noclean
      --build-options
        "-DCMAKE_PREFIX_PATH=${prefix}"
        "-DCMAKE_CXX_COMPILER=${CMAKE_CXX_COMPILER}"
        "-DCMAKE_CXX_FLAGS=${CMAKE_CXX_FLAGS}"
        "-DFERRY_TORCH_CONFIG=${FERRY_TORCH_CONFIG}"
        "-DZLIB_INCLUDE_DIR=${ZLIB_INCLUDE_DIR}"
        "-DZLIB_LIBRARY=${ZLIB_LIBRARY_RELEASE}"
        -DCMAKE_DISABLE_FIND_PACKAGE_fmt=ON
        -DCMAKE_DISABLE_FIND_PACKAGE_nlohmann_json=ON
      --test-command ${ARGN})
  set_tests_properties(${name} PROPERTIES FIXTURES_REQUIRED package PASS_REGULAR_EXPRESSION "${expected}")
endfunction()

ferry_test_example(package_serves_a_program cpp "tensors from cuda:3 to cpu.*wrote on_cpu.ckpt"
  to_cpu "${PROJECT_SOURCE_DIR}/examples/model.ckpt" on_cpu.ckpt)

set_tests_properties(package_serves_a_program PROPERTIES FIXTURES_SETUP examples)
add_test(NAME example_feeds_a_runtime
  COMMAND package/cpp/run_mlp "${PROJECT_SOURCE_DIR}/examples/model.ckpt" state_dict/encoder encoded.pt)
set_tests_properties(example_feeds_a_runtime PROPERTIES FIXTURES_REQUIRED examples FIXTURES_SETUP built_files)

# Never built: it gives clang-tidy a compile command for the examples.
add_library(ferry_example OBJECT EXCLUDE_FROM_ALL examples/cpp/to_cpu.cpp examples/cpp/run_mlp.cpp)
set_target_properties(ferry_example PROPERTIES UNITY_BUILD OFF)
target_link_libraries(ferry_example PRIVATE tensorferry::core)

if(TARGET tensorferry::sim)
  ferry_test_example(package_serves_sim sim
    "slope 2 on sim:3, which holds 68 bytes.*same device.*sim:3 and cpu.*sim out of memory" train_on_sim)
  add_library(ferry_sim_example OBJECT EXCLUDE_FROM_ALL examples/sim/train_on_sim.cpp)
  target_link_libraries(ferry_sim_example PRIVATE tensorferry::sim)
elseif(Torch_DIR)
  message(FATAL_ERROR "Torch_DIR is ${Torch_DIR}, which holds no TorchConfig.cmake.")
endif()

if(TARGET tensorferry::torch)
  include(cmake/LibTorchTests.cmake)
endif()

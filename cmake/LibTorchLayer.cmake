# Defines tensorferry::torch where LibTorch is found. It is compiled for that version of LibTorch.

ferry_find_libtorch(libtorch)
if(NOT libtorch)
  return()
endif()

# The core has to use the same std::string as LibTorch, and wheels up to PyTorch 2.6 use the old one.
get_target_property(torch_definitions ${libtorch} INTERFACE_COMPILE_DEFINITIONS)
if("${torch_definitions} ${TORCH_CXX_FLAGS}" MATCHES "CXX11_ABI=0" AND NOT CMAKE_CXX_FLAGS MATCHES "CXX11_ABI=0")
  message(STATUS "tensorferry::torch is left out: this LibTorch needs -D_GLIBCXX_USE_CXX11_ABI=0 in CMAKE_CXX_FLAGS")
  return()
endif()

file(GLOB torch_sources CONFIGURE_DEPENDS libtorch/*.cpp)
add_library(ferry_torch STATIC ${torch_sources})
add_library(tensorferry::torch ALIAS ferry_torch)
ferry_own_target(ferry_torch)
# One unit reads LibTorch's headers once.
set_target_properties(ferry_torch PROPERTIES EXPORT_NAME torch POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON)
# An installed package finds LibTorch afresh: see tensorferryConfig.cmake.
target_link_libraries(ferry_torch PUBLIC ferry_core $<BUILD_INTERFACE:${libtorch}>)

if(PROJECT_IS_TOP_LEVEL)  # For `make bench`.
  add_executable(time_load EXCLUDE_FROM_ALL bench/time_load.cpp)
  target_link_libraries(time_load PRIVATE ferry_torch)

  # For `make test` and `make test-gpu`. libtorch.so brings the CUDA backend, which no symbol refers to.
  find_library(FERRY_TORCH_LIBRARY torch HINTS "${Torch_DIR}/../../../lib")
  add_executable(ferry_cuda_test EXCLUDE_FROM_ALL tests/libtorch/cuda_test.cpp)
  target_compile_options(ferry_cuda_test PRIVATE -O0)
  target_link_libraries(ferry_cuda_test PRIVATE ferry_torch tensorferry::sim
    -Wl,--no-as-needed,--allow-shlib-undefined "${FERRY_TORCH_LIBRARY}")
endif()

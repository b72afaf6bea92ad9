# Defines tensorferry::sim where LibTorch is found. The backend has to be compiled for the very LibTorch that a
# program uses, so an installed package holds its source and the program's own build compiles it.

# Sets `result` to a target for LibTorch, or to nothing. A project's own find_package(Torch) wins. Otherwise
# LibTorch is sought on CMAKE_PREFIX_PATH without its CMake package, which in a CUDA build needs the toolkit.
function(ferry_find_libtorch result)
  set(${result} "" PARENT_SCOPE)
  if(WIN32)
    if(TARGET torch OR Torch_DIR)
      message(WARNING "tensorferry::torch and tensorferry::sim are not supported on Windows: LibTorch needs "
        "Visual Studio there, and tensorferry needs MinGW. Use WSL, or tensorferry::core alone.")
    endif()
    return()
  endif()
  if(TARGET torch)
    set(${result} torch PARENT_SCOPE)
    return()
  endif()
  if(NOT TARGET ferry_libtorch)
    find_file(FERRY_TORCH_CONFIG TorchConfig.cmake HINTS "${Torch_DIR}"
      PATHS ${CMAKE_PREFIX_PATH} ENV CMAKE_PREFIX_PATH PATH_SUFFIXES share/cmake/Torch Torch)
    if(NOT FERRY_TORCH_CONFIG)
      return()
    endif()
    get_filename_component(root "${FERRY_TORCH_CONFIG}/../../../.." ABSOLUTE)
    file(READ "${FERRY_TORCH_CONFIG}" config)
    string(REGEX MATCH "_GLIBCXX_USE_CXX11_ABI=[01]" abi "${config}")
    add_library(ferry_libtorch INTERFACE IMPORTED GLOBAL)
    target_include_directories(ferry_libtorch INTERFACE "${root}/include" "${root}/include/torch/csrc/api/include")
    target_link_libraries(ferry_libtorch INTERFACE
      "${root}/lib/libtorch_cpu${CMAKE_SHARED_LIBRARY_SUFFIX}" "${root}/lib/libc10${CMAKE_SHARED_LIBRARY_SUFFIX}")
    target_compile_definitions(ferry_libtorch INTERFACE ${abi})
  endif()
  set(${result} ferry_libtorch PARENT_SCOPE)
endfunction()

function(ferry_add_sim source_dir include_dir)
  ferry_find_libtorch(libtorch)
  if(NOT libtorch OR TARGET tensorferry::sim)
    return()
  endif()
  file(GLOB sources "${source_dir}/*.cpp")
  add_library(ferry_sim STATIC EXCLUDE_FROM_ALL ${sources})
  add_library(tensorferry::sim ALIAS ferry_sim)
  # One unit reads PyTorch's headers once.
  set_target_properties(ferry_sim PROPERTIES POSITION_INDEPENDENT_CODE ON UNITY_BUILD ON UNITY_BUILD_BATCH_SIZE 0)
  target_compile_features(ferry_sim PUBLIC cxx_std_20)
  target_include_directories(ferry_sim PUBLIC "${include_dir}")
  target_link_libraries(ferry_sim PUBLIC ${libtorch})
endfunction()

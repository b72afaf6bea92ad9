# tensorferry::core is a static library, so a program links what it calls. It needs none of their headers.
include(CMakeFindDependencyMacro)
find_dependency(Threads)
find_dependency(ZLIB)

include("${CMAKE_CURRENT_LIST_DIR}/tensorferryTargets.cmake")

include("${CMAKE_CURRENT_LIST_DIR}/tensorferrySim.cmake")
get_target_property(_ferry_include_dir tensorferry::core INTERFACE_INCLUDE_DIRECTORIES)
ferry_add_sim("${CMAKE_CURRENT_LIST_DIR}/sim" "${_ferry_include_dir}")
unset(_ferry_include_dir)

ferry_find_libtorch(_ferry_libtorch)
if(_ferry_libtorch AND NOT TARGET tensorferry::torch)
  include("${CMAKE_CURRENT_LIST_DIR}/tensorferryTorchTargets.cmake" OPTIONAL)
  if(TARGET tensorferry::torch)
    target_link_libraries(tensorferry::torch INTERFACE ${_ferry_libtorch})
  endif()
endif()
unset(_ferry_libtorch)

# ferry_own_target(TARGET): compiles TARGET as this project's own code, with the inner headers in sight.
function(ferry_own_target target)
  target_link_libraries(${target} PRIVATE $<BUILD_INTERFACE:ferry_internal>)

  # Under CMAKE_UNITY_BUILD, which clang-tidy and the sanitizers use for speed, each folder is one unit.
  # Batches of a fixed size would make names clash or not, depending on which files exist.
  set_target_properties(${target} PROPERTIES UNITY_BUILD_MODE GROUP)
  get_target_property(sources ${target} SOURCES)
  foreach(source IN LISTS sources)
    cmake_path(GET source PARENT_PATH folder)
    cmake_path(GET folder FILENAME group)
    # The largest folder is halved, or else one core would still be compiling it when all others are done.
    if(group STREQUAL "ops" AND source MATCHES "/[a-l][^/]*$")
      set(group ops_a_to_l)
    endif()
    set_source_files_properties("${source}" PROPERTIES UNITY_GROUP "${group}")
  endforeach()
endfunction()

# Embeds the HTML, CSS and JavaScript of src/ops/html in a source file, whose path is `ferry_html_assets`.

# Joins the files in the given order. Editing one makes the build run CMake again.
function(ferry_read_html_assets variable)
  set(joined "")
  foreach(name IN LISTS ARGN)
    set(path "${PROJECT_SOURCE_DIR}/src/ops/html/${name}")
    set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS "${path}")
    file(READ "${path}" content)
    string(APPEND joined "${content}")
  endforeach()
  # A browser drops carriage returns before it compares a script with the hash in the page's policy.
  string(REPLACE "\r" "" joined "${joined}")
  set(${variable} "${joined}" PARENT_SCOPE)
endfunction()

ferry_read_html_assets(ferry_page_markup page.html)
ferry_read_html_assets(ferry_page_style page.css)
ferry_read_html_assets(ferry_page_script elements.js model.js treemap.js tree.js findings.js page.js)

set(ferry_html_assets "${PROJECT_BINARY_DIR}/generated/html_assets.cpp")
configure_file("${PROJECT_SOURCE_DIR}/src/ops/html/assets.cpp.in" "${ferry_html_assets}" @ONLY)

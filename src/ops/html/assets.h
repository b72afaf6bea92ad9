// The page's source files, which cmake/HtmlAssets.cmake embeds.
#pragma once

#include <string_view>

namespace ferry::detail {

extern const std::string_view kPageMarkup;  ///< It has slots such as `{{title}}`.
extern const std::string_view kPageStyle;
extern const std::string_view kPageScript;

}  // namespace ferry::detail

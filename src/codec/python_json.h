// Makes the JSON that Python writes acceptable to a strict parser.
#pragma once

#include <string>

namespace ferry::detail {

/// Python writes NaN and Infinity as bare words, which JSON lacks. Each becomes a string of the same length.
void quote_bare_floats(std::string& json);

}  // namespace ferry::detail

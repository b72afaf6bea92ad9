// Handles the text encodings within pickles, and the names that changed between Python 2 and 3.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace ferry::detail {

/// Returns the bytes of a quoted Python 2 string literal.
[[nodiscard]] std::optional<std::string> decode_string_literal(std::string_view literal);

/// Converts Python's "raw-unicode-escape" encoding to UTF-8.
[[nodiscard]] std::optional<std::string> decode_raw_unicode(std::string_view line);

/// Returns true for valid UTF-8 as pickle defines it, which allows lone surrogates.
[[nodiscard]] bool is_pickle_utf8(std::string_view bytes);

/// Protocol 2 has no opcode for bytes, so it stores them as text with one code point per byte.
[[nodiscard]] std::optional<std::string> utf8_to_latin1(std::string_view utf8);
[[nodiscard]] std::string latin1_to_utf8(std::string_view bytes);

/// Returns the Python 3 module and name of a global in a protocol below 3. Only the names that this library
/// has to recognise are translated. Python translates the rest when it loads what we write.
[[nodiscard]] std::pair<std::string_view, std::string_view> python3_name(std::string_view module,
                                                                         std::string_view name);

}  // namespace ferry::detail

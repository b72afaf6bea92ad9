// The text encodings within pickles, and the names that changed between Python 2 and 3.
#pragma once

#include <optional>
#include <string>
#include <string_view>
#include <utility>

namespace ferry::detail {

/// The bytes of a quoted Python 2 string literal.
[[nodiscard]] std::optional<std::string> decode_string_literal(std::string_view literal);

/// "raw-unicode-escape" to UTF-8.
[[nodiscard]] std::optional<std::string> decode_raw_unicode(std::string_view line);

/// UTF-8 as pickles hold it, which allows lone surrogates.
[[nodiscard]] bool is_pickle_utf8(std::string_view bytes);

/// Protocol 2 has no opcode for bytes, and holds them as text with one code point each.
[[nodiscard]] std::optional<std::string> utf8_to_latin1(std::string_view utf8);
[[nodiscard]] std::string latin1_to_utf8(std::string_view bytes);

/// The Python 3 module and name of a global in a protocol below 3. Only the names that this library reasons
/// about are translated. Python translates the rest when it loads what we write.
[[nodiscard]] std::pair<std::string_view, std::string_view> python3_name(std::string_view module,
                                                                         std::string_view name);

}  // namespace ferry::detail

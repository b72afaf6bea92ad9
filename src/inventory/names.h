// Helpers for the rules that judge a tensor or a module by its name.
#pragma once

#include <initializer_list>
#include <string_view>

namespace ferry::detail {

using NameList = std::initializer_list<std::string_view>;

[[nodiscard]] bool is_among(std::string_view name, NameList names);

/// True if `name` contains one of the lowercase `words`, in any case, with no letter directly before or
/// after.
[[nodiscard]] bool has_word(std::string_view name, NameList words);

/// The part of a dotted key after its last dot: "bias" for "encoder.0.bias".
[[nodiscard]] std::string_view last_part(std::string_view key);

}  // namespace ferry::detail

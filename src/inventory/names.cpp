#include "inventory/names.h"

#include <algorithm>
#include <string>

#include "base/text.h"

namespace ferry::detail {

bool is_among(std::string_view name, NameList names) { return std::ranges::find(names, name) != names.end(); }

bool has_word(std::string_view name, NameList words) {
  const std::string lower = lowercase(name);
  const auto is_letter = [&](std::size_t at) {
    return at < lower.size() && lower[at] >= 'a' && lower[at] <= 'z';
  };
  return std::ranges::any_of(words, [&](std::string_view word) {
    for (std::size_t at = lower.find(word); at != std::string::npos; at = lower.find(word, at + 1)) {
      if ((at == 0 || !is_letter(at - 1)) && !is_letter(at + word.size())) return true;
    }
    return false;
  });
}

std::string_view last_part(std::string_view key) { return key.substr(key.rfind('.') + 1); }

}  // namespace ferry::detail

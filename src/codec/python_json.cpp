#include "codec/python_json.h"

#include "base/text.h"

namespace ferry::detail {

void quote_bare_floats(std::string& json) {
  bool in_string = false;
  for (std::size_t at = 0; at < json.size(); ++at) {
    const char c = json[at];
    if (c == '"') in_string = !in_string;
    if (in_string && c == '\\') ++at;
    if (in_string || (c != 'N' && c != 'I' && c != '-')) continue;
    for (const std::string_view word : {"NaN", "Infinity", "-Infinity"}) {
      if (json.compare(at, word.size(), word) != 0) continue;
      json.replace(at, word.size(), text("\"{}\"", word.substr(0, word.size() - 2)));
      at += word.size() - 1;
      break;
    }
  }
}

}  // namespace ferry::detail

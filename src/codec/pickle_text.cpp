#include "codec/pickle_text.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/text.h"

namespace ferry::detail {
namespace {

/// Removes between `fewest` and `most` digits from the front of `rest`, and returns their value.
std::optional<unsigned> take_number(std::string_view& rest, std::size_t fewest, std::size_t most, int base) {
  unsigned value = 0;
  const char* end = std::from_chars(rest.data(), rest.data() + std::min(most, rest.size()), value, base).ptr;
  const auto length = static_cast<std::size_t>(end - rest.data());
  if (length < fewest) return std::nullopt;
  rest.remove_prefix(length);
  return value;
}

char take(std::string_view& rest) {
  const char c = rest.front();
  rest.remove_prefix(1);
  return c;
}

}  // namespace

std::optional<std::string> decode_string_literal(std::string_view literal) {
  if (literal.size() < 2 || literal.front() != literal.back()) return std::nullopt;
  if (literal.front() != '\'' && literal.front() != '"') return std::nullopt;
  std::string_view rest = literal.substr(1, literal.size() - 2);
  std::string out;
  while (!rest.empty()) {
    if (const char c = take(rest); c != '\\') {
      out += c;
    } else if (rest.empty()) {
      return std::nullopt;
    } else if (const std::optional<unsigned> octal = take_number(rest, 1, 3, 8)) {
      out += static_cast<char>(*octal);
    } else if (const char letter = take(rest); letter == 'x') {
      const std::optional<unsigned> byte = take_number(rest, 2, 2, 16);
      if (!byte) return std::nullopt;
      out += static_cast<char>(*byte);
    } else if (const std::size_t at = std::string_view("abfnrtv\\'\"").find(letter);
               at != std::string::npos) {
      out += std::string_view("\a\b\f\n\r\t\v\\'\"")[at];
    } else {
      out.append({'\\', letter});
    }
  }
  return out;
}

std::optional<std::string> decode_raw_unicode(std::string_view line) {
  std::string out;
  while (!line.empty()) {
    const char c = take(line);
    if (c != '\\' || line.empty()) {
      append_code_point(out, static_cast<unsigned char>(c));
    } else if (const char letter = take(line); letter == 'u' || letter == 'U') {
      const std::size_t digits = letter == 'u' ? 4 : 8;
      const std::optional<unsigned> code = take_number(line, digits, digits, 16);
      if (!code || *code > 0x10FFFF) return std::nullopt;
      append_code_point(out, *code);
    } else {
      out += '\\';
      append_code_point(out, static_cast<unsigned char>(letter));
    }
  }
  return out;
}

bool is_pickle_utf8(std::string_view bytes) {
  const auto is_continuation = [](char c) { return (static_cast<unsigned char>(c) & 0xC0U) == 0x80; };
  while (!bytes.empty()) {
    if (static_cast<unsigned char>(bytes.front()) < 0x80) {
      bytes.remove_prefix(1);
    } else if (bytes.size() >= 3 && bytes[0] == '\xED' && is_continuation(bytes[1]) &&
               is_continuation(bytes[2])) {
      bytes.remove_prefix(3);
    } else if (!take_code_point(bytes)) {
      return false;
    }
  }
  return true;
}

std::optional<std::string> utf8_to_latin1(std::string_view utf8) {
  std::string out;
  out.reserve(utf8.size());
  while (!utf8.empty()) {
    const auto lead_byte = static_cast<unsigned char>(take(utf8));
    if (lead_byte >= 0x80 && (lead_byte > 0xC3 || utf8.empty())) return std::nullopt;
    out += static_cast<char>(lead_byte < 0x80
                                 ? lead_byte
                                 : (lead_byte & 3U) << 6U | (static_cast<unsigned char>(take(utf8)) & 0x3FU));
  }
  return out;
}

std::string latin1_to_utf8(std::string_view bytes) {
  std::string out;
  out.reserve(bytes.size() + bytes.size() / 2);
  for (const char byte : bytes) append_code_point(out, static_cast<unsigned char>(byte));
  return out;
}

std::pair<std::string_view, std::string_view> python3_name(std::string_view module, std::string_view name) {
  if (module == "copy_reg") return {"copyreg", name};
  if (module != "__builtin__") return {module, name};
  struct Renamed {
    std::string_view old_name;
    std::string_view module;
    std::string_view name;
  };
  constexpr auto kRenamed = std::to_array<Renamed>({{"xrange", "builtins", "range"},
                                                    {"unicode", "builtins", "str"},
                                                    {"basestring", "builtins", "str"},
                                                    {"long", "builtins", "int"},
                                                    {"unichr", "builtins", "chr"},
                                                    {"reduce", "functools", "reduce"},
                                                    {"intern", "sys", "intern"}});
  const auto* renamed = std::ranges::find(kRenamed, name, &Renamed::old_name);
  if (renamed != kRenamed.end()) return {renamed->module, renamed->name};
  return {"builtins", name};
}

}  // namespace ferry::detail

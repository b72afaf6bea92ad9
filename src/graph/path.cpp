#include "graph/path.h"

#include "base/text.h"

namespace ferry::detail {
namespace {

bool needs_quotes(std::string_view name) {
  if (name.empty() || name.front() == '[' || name.front() == '<') return true;
  if (name.front() == ' ' || name.back() == ' ') return true;
  for (const char c : name) {
    if (c == '/' || c == '*' || c == '=' || c == '"' || c == '\\') return true;
  }
  return needs_escaping(name);
}

void append_quoted(std::string& out, std::string_view name) {
  std::string backslashed;
  for (const char c : name) {
    if (c == '"' || c == '\\') backslashed += '\\';
    backslashed += c;
  }
  out.append("\"").append(escaped(backslashed)).append("\"");
}

}  // namespace

std::string Segment::plain() const {
  if (type == Type::index && text.empty()) return std::to_string(number);
  if (type == Type::special && number >= 0) return detail::text("{} {}", text, number);
  return std::string(text);
}

void append_segment(std::string& out, const Segment& segment) {
  if (segment.type == Segment::Type::special) {
    out.append("<").append(segment.plain()).append(">");
  } else if (segment.type == Segment::Type::index) {
    out += segment.plain();
  } else if (segment.ambiguous || needs_quotes(segment.text)) {
    append_quoted(out, segment.text);
  } else {
    out += segment.text;
  }
}

std::string path_text(std::span<const Segment* const> upwards) {
  if (upwards.empty()) return std::string(kRootPath);
  std::string out;
  for (auto segment = upwards.rbegin(); segment != upwards.rend(); ++segment) {
    if (segment != upwards.rbegin()) out += '/';
    append_segment(out, **segment);
  }
  return out;
}

bool is_integer_text(std::string_view text) {
  if (text == "0") return true;
  if (text.starts_with('-')) text.remove_prefix(1);
  return !text.empty() && text.front() != '0' &&
         text.find_first_not_of("0123456789") == std::string_view::npos;
}

}  // namespace ferry::detail

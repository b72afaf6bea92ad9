#include "base/json_writer.h"

#include <algorithm>

#include <cmath>

#include "base/text.h"

namespace ferry::detail {
namespace {

bool needs_no_escape(char c) { return c >= 0x20 && c < 0x7F && c != '"' && c != '\\'; }

void append_escaped(std::string& out, std::string_view rest) {
  while (!rest.empty()) {
    const std::string_view before = rest;
    const char32_t code = take_code_point(rest).value_or(0xFFFD);
    const std::string_view character = before.substr(0, before.size() - rest.size());
    if (code <= 0xFFFF && needs_escaping(character)) {
      out += text("\\u{:04x}", static_cast<unsigned>(code));
      continue;
    }
    if (code == '"' || code == '\\') out += '\\';
    out += character;
  }
}

}  // namespace

JsonWriter& JsonWriter::real(double number) {
  return std::isfinite(number) ? literal(text("{}", number)) : null();
}

JsonWriter& JsonWriter::begin_object() {
  if (needs_comma_) out_ += ',';
  out_ += needs_comma_ || out_.ends_with('[') ? "\n  {" : "{";
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::begin_array() {
  literal("[");
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::key(std::string_view name) {
  literal("\"");
  out_.append(name).append("\": ");
  needs_comma_ = false;
  return *this;
}

JsonWriter& JsonWriter::value(std::string_view bytes) {
  literal("\"");
  if (std::ranges::all_of(bytes, needs_no_escape)) {
    out_ += bytes;
  } else {
    append_escaped(out_, bytes);
  }
  return close('"');
}

JsonWriter& JsonWriter::literal(std::string_view token) {
  if (needs_comma_) out_ += ", ";
  out_ += token;
  needs_comma_ = true;
  return *this;
}

JsonWriter& JsonWriter::close(char bracket) {
  out_ += bracket;
  needs_comma_ = true;
  return *this;
}

}  // namespace ferry::detail

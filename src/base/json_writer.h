// Writes JSON straight to a string, because building a DOM of 50,000 rows would take longer than reading the
// file.
#pragma once

#include <concepts>
#include <string>
#include <string_view>
#include <utility>

namespace ferry::detail {

/// The caller keeps the structure balanced. An object in an array starts a new line.
class JsonWriter {
 public:
  JsonWriter& begin_object();
  JsonWriter& end_object() { return close('}'); }
  JsonWriter& begin_array();
  JsonWriter& end_array() { return close(']'); }

  /// `name` is written as it is, so it must not need escaping.
  JsonWriter& key(std::string_view name);

  /// Writes any bytes as a string. Invalid UTF-8 becomes U+FFFD, and a character that could control a
  /// terminal becomes a \u escape.
  JsonWriter& value(std::string_view bytes);
  JsonWriter& value(std::integral auto number) { return literal(std::to_string(number)); }
  JsonWriter& boolean(bool flag) { return literal(flag ? "true" : "false"); }
  /// JSON has no infinities or NaN, so they are written as null.
  JsonWriter& real(double number);
  JsonWriter& null() { return literal("null"); }
  /// Writes a finished document as one value.
  JsonWriter& embed(std::string_view document) { return literal(document.substr(0, document.size() - 1)); }

  JsonWriter& field(std::string_view name, const auto& content) { return key(name).value(content); }
  JsonWriter& strings(std::string_view name, const auto& items) {
    key(name).begin_array();
    for (const std::string_view item : items) value(item);
    return end_array();
  }

  /// Returns the document, with a final newline.
  [[nodiscard]] std::string finish() { return std::move(out_ += '\n'); }

 private:
  JsonWriter& literal(std::string_view token);
  JsonWriter& close(char bracket);

  std::string out_;
  bool needs_comma_ = false;
};

}  // namespace ferry::detail

// Splits TorchScript source into tokens. PyTorch prints one statement or parameter on each line.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <string_view>

namespace ferry::detail {

struct ScriptToken {
  enum class Type : std::uint8_t { other, name, string };

  Type type = Type::other;
  std::string_view text{};  ///< A name includes its dots. A string's text is what lies between its quotes.
  std::size_t offset = 0;

  [[nodiscard]] bool is(std::string_view word) const { return type != Type::string && text == word; }
};

class ScriptTokens {
 public:
  /// `file` is the name that error messages use.
  ScriptTokens(std::string_view code, std::string_view file) : code_(code), file_(file) {}

  /// Steps to the next token, and returns false at the end.
  bool next();

  /// Returns the token that lies `distance` before the current one on its line, which is at most 3.
  [[nodiscard]] const ScriptToken& back(std::size_t distance) const { return window_.at(distance); }
  /// Returns the first token of the line.
  [[nodiscard]] const ScriptToken& head() const { return head_; }
  /// Returns true if the next token starts with this character.
  [[nodiscard]] bool precedes(char c) const;

  [[nodiscard]] std::size_t line() const { return line_; }
  [[nodiscard]] std::size_t indent() const { return indent_; }
  /// Returns how many tokens the line has so far.
  [[nodiscard]] std::size_t position() const { return position_; }

 private:
  void skip_blanks();

  std::string_view code_;
  std::string_view file_;
  std::size_t at_ = 0;
  std::size_t line_ = 1;
  std::size_t line_start_ = 0;
  std::size_t indent_ = 0;
  std::size_t position_ = 0;
  std::uint64_t count_ = 0;
  ScriptToken head_;
  std::array<ScriptToken, 4> window_{};
};

/// Returns true for a character of a dotted name.
[[nodiscard]] bool is_name_character(char c);

}  // namespace ferry::detail

// A path names a value in a checkpoint. docs/selectors.md defines the syntax.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ferry::detail {

inline constexpr std::string_view kRootPath = "<root>";

/// A segment is one step from a container to a value in it.
struct Segment {
  enum class Type : std::uint8_t {
    name,     ///< A string key or an attribute: `text`.
    index,    ///< An integer key or a position: `number`, or decimal `text` if it is beyond int64.
    special,  ///< Any other place, printed in angle brackets: `text`, then `number` unless it is negative.
  };

  std::string_view text{};
  std::int64_t number = -1;
  Type type = Type::name;
  /// This is set for a string key such as "3" whose dict also has the integer key 3. An unquoted 3 then means
  /// the integer, so the string is printed in quotes.
  bool ambiguous = false;

  [[nodiscard]] static Segment name(std::string_view text) { return {text, -1, Type::name}; }
  [[nodiscard]] static Segment index(std::int64_t number) { return {{}, number, Type::index}; }
  [[nodiscard]] static Segment special(std::string_view text, std::int64_t number = -1) {
    return {text, number, Type::special};
  }

  [[nodiscard]] bool is_name(std::string_view value) const { return type == Type::name && text == value; }

  /// Returns the segment without quotes or brackets.
  [[nodiscard]] std::string plain() const;
};

/// Appends the segment as text that is safe for a terminal and parses back to the same segment.
void append_segment(std::string& out, const Segment& segment);

/// Formats a path. `upwards` lists its segments from the last to the first.
[[nodiscard]] std::string path_text(std::span<const Segment* const> upwards);

/// Returns true for an integer in canonical form, such as "3" or "-7" but not "03".
[[nodiscard]] bool is_integer_text(std::string_view text);

}  // namespace ferry::detail

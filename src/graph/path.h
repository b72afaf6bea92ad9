// Paths: the names of things in a checkpoint. docs/selectors.md defines their spelling.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <string_view>

namespace ferry::detail {

inline constexpr std::string_view kRootPath = "<root>";

/// One step from a container to something that it holds.
struct Segment {
  enum class Type : std::uint8_t {
    name,     ///< A string key or an attribute: `text`.
    index,    ///< An integer key or a position: `number`, or decimal `text` if it is beyond int64.
    special,  ///< Any other place, printed in angle brackets: `text`, then `number` unless it is negative.
  };

  std::string_view text{};
  std::int64_t number = -1;
  Type type = Type::name;
  /// A string such as "3" whose dict also holds the integer 3, which is then what the bare spelling names.
  bool ambiguous = false;

  [[nodiscard]] static Segment name(std::string_view text) { return {text, -1, Type::name}; }
  [[nodiscard]] static Segment index(std::int64_t number) { return {{}, number, Type::index}; }
  [[nodiscard]] static Segment special(std::string_view text, std::int64_t number = -1) {
    return {text, number, Type::special};
  }

  [[nodiscard]] bool is_name(std::string_view value) const { return type == Type::name && text == value; }

  /// The segment without quotes or brackets.
  [[nodiscard]] std::string plain() const;
};

/// Appends the segment's spelling, which is safe for a terminal and parses back to the segment.
void append_segment(std::string& out, const Segment& segment);

/// The path whose segments, from its last up to its first, are `upwards`.
[[nodiscard]] std::string path_text(std::span<const Segment* const> upwards);

/// True for the spelling of an integer: "3" or "-7", but not "03".
[[nodiscard]] bool is_integer_text(std::string_view text);

}  // namespace ferry::detail

// Formats aligned columns and coloured text for a terminal.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::detail {

enum class Style : std::uint8_t { plain, bold, faint, good, odd, bad, accent };

/// Returns `content` between the style's escape sequences, or unchanged if `colour` is false.
[[nodiscard]] std::string styled(std::string_view content, Style style, bool colour);

/// Returns the number of terminal columns that escaped text takes. A wide character takes two, and a
/// combining character takes none.
[[nodiscard]] std::size_t display_width(std::string_view content);

/// Returns `content`, with "..." in place of its middle if it has more than `most` characters.
[[nodiscard]] std::string shortened(std::string_view content, std::size_t most);

class Table {
 public:
  enum class Align : std::uint8_t { left, right };

  explicit Table(std::vector<Align> columns) : aligns_(std::move(columns)), widths_(aligns_.size()) {}

  /// Adds the next cell, row by row. `content` must already be escaped.
  Table& add(std::string_view content, Style style = Style::plain);

  /// Returns one line per row, with no trailing spaces.
  [[nodiscard]] std::string render(bool colour, std::size_t indent = 0) const;

 private:
  struct Cell {
    std::size_t end;  ///< The offset in `contents_` at which the cell's text ends.
    std::uint32_t width;
    Style style;
  };

  std::vector<Align> aligns_;
  std::vector<std::size_t> widths_;
  std::vector<Cell> cells_;
  std::string contents_;
};

}  // namespace ferry::detail

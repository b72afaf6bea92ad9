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

/// Returns `content` with line breaks between words, so that it fits text_width(). Each line but the first
/// starts with `indent` spaces.
[[nodiscard]] std::string wrapped(std::string_view content, std::size_t indent = 0);

/// Returns the number of columns that this thread's tables have to fit, or 0 if there is no limit.
[[nodiscard]] std::size_t text_width();

/// Sets text_width() for as long as it lives. A width of 0 leaves it as it is.
class TextWidthScope {
 public:
  explicit TextWidthScope(std::size_t columns);
  TextWidthScope(const TextWidthScope&) = delete;
  TextWidthScope& operator=(const TextWidthScope&) = delete;
  ~TextWidthScope();

 private:
  std::size_t outer_;
};

class Table {
 public:
  enum class Align : std::uint8_t { left, right };

  explicit Table(std::vector<Align> columns) : aligns_(std::move(columns)), widths_(aligns_.size()) {}

  /// Adds the next cell, row by row. `content` must already be escaped.
  Table& add(std::string_view content, Style style = Style::plain);

  /// Returns one line per row, with no trailing spaces. A row that does not fit text_width() takes further
  /// lines, so that its paths stay whole and can be copied.
  [[nodiscard]] std::string render(bool colour, std::size_t indent = 0) const;

 private:
  struct Cell {
    std::size_t end;  ///< The offset in `contents_` at which the cell's text ends.
    std::uint32_t width;
    Style style;
  };

  [[nodiscard]] std::vector<std::size_t> fitted_widths(std::size_t indent) const;

  std::vector<Align> aligns_;
  std::vector<std::size_t> widths_;
  std::vector<Cell> cells_;
  std::string contents_;
};

}  // namespace ferry::detail

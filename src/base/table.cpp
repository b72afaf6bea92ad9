#include "base/table.h"

#include <algorithm>
#include <array>
#include <span>

#include "base/text.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kGap = 2;

/// A wider cell overflows its column, so that one 200-character key does not push every row off the screen.
constexpr std::size_t kWidestColumn = 100;

struct Range {
  char32_t first;
  char32_t last;
};

// wcwidth() depends on the locale, which a library must not set. These tables cover the Unicode blocks that
// are likely in keys.
constexpr auto kWide = std::to_array<Range>({{0x1100, 0x115F},
                                             {0x2705, 0x2705},
                                             {0x2728, 0x2728},
                                             {0x274C, 0x274C},
                                             {0x2B50, 0x2B50},
                                             {0x2E80, 0x303E},
                                             {0x3041, 0xA4CF},
                                             {0xAC00, 0xD7A3},
                                             {0xF900, 0xFAFF},
                                             {0xFE30, 0xFE6F},
                                             {0xFF01, 0xFF60},
                                             {0xFFE0, 0xFFE6},
                                             {0x1F300, 0x1F64F},
                                             {0x1F680, 0x1F6FF},
                                             {0x1F7E0, 0x1F7EB},
                                             {0x1F900, 0x1F9FF},
                                             {0x1FA70, 0x1FAFF},
                                             {0x20000, 0x3FFFD}});
constexpr auto kCombining = std::to_array<Range>({{0x300, 0x36F},
                                                  {0x483, 0x489},
                                                  {0x591, 0x5BD},
                                                  {0x64B, 0x65F},
                                                  {0xE31, 0xE31},
                                                  {0xE34, 0xE3A},
                                                  {0xE47, 0xE4E},
                                                  {0x1160, 0x11FF},
                                                  {0x1AB0, 0x1AFF},
                                                  {0x1DC0, 0x1DFF},
                                                  {0x20D0, 0x20FF},
                                                  {0x3099, 0x309A},
                                                  {0xFE00, 0xFE0F},
                                                  {0xFE20, 0xFE2F}});

bool within(std::span<const Range> ranges, char32_t code) {
  return std::ranges::any_of(ranges,
                             [code](Range range) { return code >= range.first && code <= range.last; });
}

void append_styled(std::string& out, std::string_view content, Style style, bool colour) {
  constexpr auto kCodes = std::to_array<std::string_view>({"", "1", "2", "32", "33", "31", "36"});
  if (!colour || style == Style::plain || content.empty()) {
    out += content;
    return;
  }
  out.append("\x1b[").append(kCodes.at(static_cast<std::size_t>(style))).append("m");
  out.append(content).append("\x1b[0m");
}

}  // namespace

std::string styled(std::string_view content, Style style, bool colour) {
  std::string out;
  append_styled(out, content, style, colour);
  return out;
}

std::size_t display_width(std::string_view content) {
  if (std::ranges::all_of(content, [](char c) { return static_cast<unsigned char>(c) < 0x80; })) {
    return content.size();
  }
  std::size_t width = 0;
  while (!content.empty()) {
    const char32_t code = take_code_point(content).value_or(U'?');
    if (!within(kCombining, code)) width += within(kWide, code) ? 2U : 1U;
  }
  return width;
}

std::string shortened(std::string_view content, std::size_t most) {
  std::vector<std::size_t> starts;
  for (std::size_t i = 0; i < content.size(); ++i) {
    if ((static_cast<unsigned char>(content[i]) & 0xC0U) != 0x80) starts.push_back(i);
  }
  if (starts.size() <= most) return std::string(content);
  const std::size_t kept = (std::max<std::size_t>(most, 5) - 3) / 2;
  return text("{}...{}", content.substr(0, starts[kept]), content.substr(starts[starts.size() - kept]));
}

Table& Table::add(std::string_view content, Style style) {
  const std::size_t width = std::min(display_width(content), kWidestColumn + 1);
  std::size_t& column_width = widths_[cells_.size() % widths_.size()];
  if (width <= kWidestColumn) column_width = std::max(column_width, width);
  contents_ += content;
  cells_.push_back({contents_.size(), static_cast<std::uint32_t>(width), style});
  return *this;
}

std::string Table::render(bool colour, std::size_t indent) const {
  std::string out;
  out.reserve(contents_.size() + cells_.size() * 2 * kGap);
  std::size_t start = 0;
  std::size_t column = 0;
  std::size_t blanks = indent;  // These spaces are written before the next cell that has content.
  for (const Cell& cell : cells_) {
    const std::size_t padding = widths_[column] - std::min<std::size_t>(cell.width, widths_[column]);
    const bool right = aligns_[column] == Align::right;
    if (right) blanks += padding;
    if (cell.end > start) {
      out.append(blanks, ' ');
      append_styled(out, std::string_view(contents_).substr(start, cell.end - start), cell.style, colour);
      blanks = 0;
    }
    blanks += kGap + (right ? 0 : padding);
    start = cell.end;
    if (++column == widths_.size()) {
      out += '\n';
      column = 0;
      blanks = indent;
    }
  }
  return out;
}

}  // namespace ferry::detail

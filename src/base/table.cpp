#include "base/table.h"

#include <algorithm>
#include <array>
#include <numeric>
#include <span>

#include "base/text.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kGap = 2;

/// A wider cell overflows its column, so that one 200-character key does not push every row off the screen.
constexpr std::size_t kWidestColumn = 100;

/// Fitting a table makes no column narrower than this, which leaves most shapes whole.
constexpr std::size_t kNarrowestColumn = 20;
/// Only the first, whose cells can have a line to themselves, then goes down to this.
constexpr std::size_t kNarrowestFirstColumn = 6;
/// A last column with less room than this goes on the next line, under this indent.
constexpr std::size_t kNarrowestProse = 28;
constexpr std::size_t kProseIndent = 4;

thread_local std::size_t current_text_width = 0;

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

/// Cuts `content` into lines of at most `columns`, between words where it can.
std::vector<std::string_view> break_lines(std::string_view content, std::size_t columns) {
  std::vector<std::string_view> lines;
  while (!content.empty()) {
    std::size_t end = 0;
    for (std::size_t width = 0; end < content.size();) {
      std::string_view rest = content.substr(end);
      static_cast<void>(take_code_point(rest));
      const std::size_t size = content.size() - end - rest.size();
      if ((width += display_width(content.substr(end, size))) > columns && end > 0) break;
      end += size;
    }
    const std::size_t space = end < content.size() ? content.rfind(' ', end) : std::string_view::npos;
    if (space != std::string_view::npos && space > content.find_first_not_of(' ')) end = space;
    lines.push_back(content.substr(0, end));
    content.remove_prefix(std::min(content.find_first_not_of(' ', end), content.size()));
  }
  return lines;
}

/// Writes a table's cells, and keeps track of the column that the line has reached.
struct LineWriter {
  /// Writes `content`, which is `width` columns wide, from the column `start` on.
  void write(std::string_view content, std::size_t width, std::size_t start, Style style) {
    if (limit != 0 && at > 0 && at + kGap > start) end_line();
    const std::size_t blanks = at == 0 ? start : std::max(start, at + kGap) - at;
    out.append(blanks, ' ');
    append_styled(out, content, style, colour);
    at += blanks + width;
  }

  void write_wrapped(std::string_view content, std::size_t start, Style style) {
    for (const std::string_view line : break_lines(content, limit - std::min(start, limit - 1)))
      write(line, display_width(line), start, style);
  }

  void end_line() {
    out += '\n';
    at = 0;
  }

  std::size_t limit;
  bool colour;
  std::string out{};
  std::size_t at = 0;
};

}  // namespace

std::size_t text_width() { return current_text_width; }

TextWidthScope::TextWidthScope(std::size_t columns) : outer_(current_text_width) {
  if (columns != 0) current_text_width = columns;
}

TextWidthScope::~TextWidthScope() { current_text_width = outer_; }

std::string wrapped(std::string_view content, std::size_t indent) {
  if (text_width() <= indent || display_width(content) <= text_width()) return std::string(content);
  std::string out;
  for (const std::string_view line : break_lines(content, text_width() - indent))
    (out.empty() ? out : out.append("\n").append(indent, ' ')).append(line);
  return out;
}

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
  const std::size_t width = std::min<std::size_t>(display_width(content), UINT32_MAX);
  std::size_t& column_width = widths_[cells_.size() % widths_.size()];
  if (width <= kWidestColumn) column_width = std::max(column_width, width);
  contents_ += content;
  cells_.push_back({contents_.size(), static_cast<std::uint32_t>(width), style});
  return *this;
}

/// Narrows the widest columns of text until the table fits. A last column of text is wrapped instead.
std::vector<std::size_t> Table::fitted_widths(std::size_t indent) const {
  std::vector<std::size_t> widths = widths_;
  if (text_width() == 0) return widths;
  if (aligns_.back() == Align::left) widths.back() = 0;
  const std::size_t gaps = kGap * (widths.size() - (widths.back() == 0 && widths.size() > 1 ? 2 : 1));
  while (std::accumulate(widths.begin(), widths.end(), indent + gaps) > text_width()) {
    std::size_t* widest = nullptr;
    for (std::size_t i = 0; i < widths.size(); ++i) {
      if (aligns_[i] == Align::left && widths[i] > (widest != nullptr ? *widest : kNarrowestColumn))
        widest = &widths[i];
    }
    if (widest == nullptr && aligns_.front() == Align::left && widths.front() > kNarrowestFirstColumn)
      widest = widths.data();
    if (widest == nullptr) break;
    --*widest;
  }
  return widths;
}

std::string Table::render(bool colour, std::size_t indent) const {
  const std::vector<std::size_t> widths = fitted_widths(indent);
  LineWriter lines{text_width(), colour};
  lines.out.reserve(contents_.size() + cells_.size() * 2 * kGap);
  std::size_t begin = 0;
  std::size_t column = 0;
  std::size_t start = indent;
  for (const Cell& cell : cells_) {
    const std::string_view content = std::string_view(contents_).substr(begin, cell.end - begin);
    const std::size_t padding = widths[column] - std::min<std::size_t>(cell.width, widths[column]);
    // The columns that still do not fit share a further line, where they stay under their headings.
    if (lines.limit != 0 && column > 0 && widths[column] > 0 && start + widths[column] > lines.limit)
      start = indent + widths.front() + kGap;
    const std::size_t from = start + (aligns_[column] == Align::right ? padding : 0);
    if (lines.limit == 0 || from + cell.width <= lines.limit) {
      if (!content.empty()) lines.write(content, cell.width, from, cell.style);
    } else {
      const bool has_room = column == 0 || from + kNarrowestProse <= lines.limit;
      lines.write_wrapped(content, has_room ? from : indent + kProseIndent, cell.style);
    }
    // Without a limit, an overlong cell pushes the rest of its row along.
    start += kGap + (lines.limit == 0 ? padding + cell.width : widths[column]);
    begin = cell.end;
    if (++column == widths.size()) {
      lines.end_line();
      column = 0;
      start = indent;
    }
  }
  return std::move(lines.out);
}

}  // namespace ferry::detail

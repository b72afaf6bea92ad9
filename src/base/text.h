// Formats, escapes and parses the text that people read and type, and suggests corrections for typos.
#pragma once

#include <fmt/format.h>

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::detail {

/// This is out of line, so that header-only fmt is instantiated in only one translation unit.
[[nodiscard]] std::string render(fmt::string_view pattern, fmt::format_args args);

template <typename... Args>
[[nodiscard]] std::string text(fmt::format_string<const Args&...> pattern, const Args&... args) {
#if FMT_VERSION >= 100000
  return render(pattern.get(), fmt::make_format_args(args...));
#else
  return render(pattern, fmt::make_format_args(args...));
#endif
}

/// Formats a size, as in "133 B", "1.5 KiB" or "19.3 MiB".
[[nodiscard]] std::string human_size(std::uint64_t bytes);

/// Parses all of `typed` as a decimal number, such as "1.5" or "1e-6". Returns nothing for anything else.
[[nodiscard]] std::optional<double> parse_real(std::string_view typed);

/// Parses a size such as "2GiB", "1.5 GB" or "4096" into bytes. Throws ErrorKind::argument.
[[nodiscard]] std::uint64_t parse_size(std::string_view typed);

/// Formats a number with its thousands separated, as in "50,000".
[[nodiscard]] std::string grouped(std::uint64_t number);

/// Formats a count with its noun, as in "1 tensor" or "50,000 tensors".
[[nodiscard]] std::string counted(std::uint64_t count, std::string_view noun);

/// Formats a shape, as in "[3, 64, 64]". A negative size prints as "*".
[[nodiscard]] std::string shape_text(std::span<const std::int64_t> shape);

/// Joins the first `limit` items and counts the rest, as in "a and b" or "a, b and 7 more".
[[nodiscard]] std::string listed(std::span<const std::string> items, std::size_t limit = 5);

/// Takes the next code point off the front of `rest`. For invalid UTF-8 it takes one byte and returns
/// nullopt.
[[nodiscard]] std::optional<char32_t> take_code_point(std::string_view& rest);
void append_code_point(std::string& out, char32_t code);
[[nodiscard]] bool is_utf8(std::string_view bytes);

/// Makes untrusted bytes safe for a terminal: control, invisible and direction-changing characters and
/// invalid UTF-8 become \n, \xNN or \uNNNN.
[[nodiscard]] std::string escaped(std::string_view raw);

/// Returns true if escaped() would change `raw`.
[[nodiscard]] bool needs_escaping(std::string_view raw);

/// Returns a word that a shell reads back as `raw`, and that is safe to print. On Windows the shell is
/// PowerShell, and elsewhere bash or zsh.
[[nodiscard]] std::string shell_quoted(std::string_view raw);

/// Returns the position of the first `=` outside quotes, as in SELECTOR=DEVICE, or npos.
[[nodiscard]] std::size_t find_assignment(std::string_view rule);

[[nodiscard]] std::string lowercase(std::string_view raw);

/// Returns the fewest insertions, deletions, substitutions and swaps of neighbours that turn `a` into `b`.
[[nodiscard]] std::size_t edit_distance(std::string_view a, std::string_view b);

/// Returns the candidate that `typed` is most likely a misspelling of, if any is close.
[[nodiscard]] std::optional<std::string_view> closest(std::string_view typed,
                                                      std::span<const std::string_view> candidates);

}  // namespace ferry::detail

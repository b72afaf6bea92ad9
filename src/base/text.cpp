#include "base/text.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <numeric>
#include <sstream>

#include "base/fail.h"

namespace ferry::detail {
namespace {

bool is_hidden(char32_t code) {
  const auto within = [code](char32_t first, char32_t last) { return code >= first && code <= last; };
  return code < 0x20 || within(0x7F, 0xA0) || code == 0xAD || code == 0x61C || within(0x200B, 0x200F) ||
         within(0x2028, 0x202E) || within(0x2060, 0x2069) || code == 0xFEFF;
}

bool is_plain_ascii(std::string_view raw) {
  return std::ranges::all_of(raw, [](char c) { return c >= 0x20 && c < 0x7F; });
}

bool is_shell_safe(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("_-+.,/:=@").find(c) != std::string_view::npos;
}

}  // namespace

std::string render(fmt::string_view pattern, fmt::format_args args) { return fmt::vformat(pattern, args); }

std::string human_size(std::uint64_t bytes) {
  if (bytes < 1024) return std::to_string(bytes) + " B";
  constexpr std::array units{"KiB", "MiB", "GiB", "TiB", "PiB", "EiB"};
  double value = static_cast<double>(bytes) / 1024;
  std::size_t unit = 0;
  for (; value >= 1023.95; ++unit) value /= 1024;
  return text("{:.1f} {}", value, units.at(unit));
}

// Apple's library has no std::from_chars for floating-point numbers before macOS 26.
std::optional<double> parse_real(std::string_view typed) {
  std::istringstream stream{std::string(typed)};
  stream.imbue(std::locale::classic());
  double value = 0;
  return stream >> std::noskipws >> value && stream.eof() ? std::optional(value) : std::nullopt;
}

std::uint64_t parse_size(std::string_view typed) {
  std::string lower = lowercase(typed);
  std::erase(lower, ' ');
  const std::size_t digits = std::min(lower.find_first_not_of("0123456789."), lower.size());
  double value = parse_real(lower.substr(0, digits)).value_or(-1);
  std::string_view unit = std::string_view(lower).substr(digits);
  if (const std::size_t power = unit.empty() ? unit.npos : std::string_view("kmgt").find(unit.front());
      power != unit.npos) {
    const bool binary = unit.substr(1).starts_with('i');
    value *= std::pow(binary ? 1024 : 1000, power + 1);
    unit.remove_prefix(binary ? 2 : 1);
  }
  if (value >= 0 && value < 0x1p62 && (unit.empty() || unit == "b"))
    return static_cast<std::uint64_t>(std::llround(value));
  fail(ErrorKind::argument, text("'{}' is not a size.", escaped(typed)),
       "Give a number and perhaps a unit, such as 2GiB or 500MB.");
}

std::string grouped(std::uint64_t number) {
  std::string digits = std::to_string(number);
  for (std::size_t end = digits.size(); end > 3; end -= 3) digits.insert(end - 3, 1, ',');
  return digits;
}

std::string counted(std::uint64_t count, std::string_view noun) {
  return text("{} {}{}", grouped(count), noun, count == 1 ? "" : "s");
}

std::string shape_text(std::span<const std::int64_t> shape) {
  std::string out = "[";
  for (const std::int64_t size : shape) {
    if (out.size() > 1) out += ", ";
    out += size < 0 ? "*" : std::to_string(size);
  }
  return out + "]";
}

std::string listed(std::span<const std::string> items, std::size_t limit) {
  const std::size_t shown = std::min(items.size(), limit);
  std::string out;
  for (std::size_t i = 0; i < shown; ++i) {
    if (i > 0) out += i + 1 == items.size() ? " and " : ", ";
    out += items[i];
  }
  if (shown < items.size()) out += text(" and {} more", items.size() - shown);
  return out;
}

std::optional<char32_t> take_code_point(std::string_view& rest) {
  const auto lead = static_cast<unsigned char>(rest.front());
  const std::string_view whole = rest;
  rest.remove_prefix(1);
  if (lead < 0x80) return lead;
  const std::size_t length = lead >= 0xF0 ? 4 : lead >= 0xE0 ? 3 : 2;
  if (lead < 0xC2 || lead > 0xF4 || whole.size() < length) return std::nullopt;
  char32_t code = lead & (0x7FU >> length);
  for (std::size_t i = 1; i < length; ++i) {
    const auto next = static_cast<unsigned char>(whole[i]);
    if ((next & 0xC0U) != 0x80) return std::nullopt;
    code = code << 6U | (next & 0x3FU);
  }
  constexpr std::array<char32_t, 5> smallest{0, 0, 0x80, 0x800, 0x10000};
  if (code < smallest.at(length) || code > 0x10FFFF || (code >= 0xD800 && code <= 0xDFFF))
    return std::nullopt;
  rest = whole.substr(length);
  return code;
}

void append_code_point(std::string& out, char32_t code) {
  if (code < 0x80) {
    out += static_cast<char>(code);
    return;
  }
  const unsigned following = code < 0x800 ? 1 : code < 0x10000 ? 2 : 3;
  out += static_cast<char>(0xFF80U >> following | code >> (6 * following));
  for (unsigned i = following; i-- > 0;) out += static_cast<char>(0x80U | (code >> (6 * i) & 0x3FU));
}

bool is_utf8(std::string_view bytes) {
  while (!bytes.empty()) {
    if (!take_code_point(bytes)) return false;
  }
  return true;
}

std::string escaped(std::string_view raw) {
  if (is_plain_ascii(raw)) return std::string(raw);
  std::string out;
  while (!raw.empty()) {
    const unsigned byte = static_cast<unsigned char>(raw.front());
    const std::optional<char32_t> code = take_code_point(raw);
    if (code && !is_hidden(*code)) {
      append_code_point(out, *code);
    } else if (byte == '\n' || byte == '\t' || byte == '\r') {
      out += byte == '\n' ? "\\n" : byte == '\t' ? "\\t" : "\\r";
    } else if (code && *code >= 0x80) {
      out += text("\\u{:04x}", static_cast<unsigned>(*code));
    } else {
      out += text("\\x{:02x}", byte);
    }
  }
  return out;
}

bool needs_escaping(std::string_view raw) { return !is_plain_ascii(raw) && escaped(raw) != raw; }

#if defined(_WIN32)

// Double quotes suit both PowerShell and cmd. Within them, PowerShell gives a meaning only to $, the backtick
// and its several double quotes. Within single quotes, it gives one only to its several single quotes.
std::string shell_quoted(std::string_view raw) {
  const auto is_safe = [](char c) { return c == '\\' || (is_shell_safe(c) && c != ',' && c != '@'); };
  if (!raw.empty() && raw.front() != '-' && std::ranges::all_of(raw, is_safe)) return std::string(raw);
  std::string inner;
  bool suits_single_quotes = !needs_escaping(raw);
  for (std::string_view rest = raw; !rest.empty();) {
    const std::string_view before = rest;
    const char32_t code = take_code_point(rest).value_or(U'\uFFFD');
    const std::string_view character = before.substr(0, before.size() - rest.size());
    const auto is_among = [&](std::u32string_view codes) { return codes.find(code) != codes.npos; };
    if (is_among(U"'\u2018\u2019\u201A\u201B")) suits_single_quotes = false;
    if (is_among(U"$`\"\u201C\u201D\u201E")) inner += '`';
    inner += needs_escaping(character)
                 ? text("$([char]::ConvertFromUtf32({}))", static_cast<std::uint32_t>(code))
                 : std::string(character);
  }
  return inner != raw && suits_single_quotes ? text("'{}'", raw) : text("\"{}\"", inner);
}

#else

std::string shell_quoted(std::string_view raw) {
  if (!raw.empty() && raw[0] != '=' && std::ranges::all_of(raw, is_shell_safe)) return std::string(raw);
  const bool as_codes = needs_escaping(raw);
  std::string out = as_codes ? "$'" : "'";
  for (const char c : raw) {
    if (as_codes && !is_shell_safe(c)) {
      out += text("\\{:03o}", static_cast<unsigned>(static_cast<unsigned char>(c)));
    } else if (c == '\'') {
      out += "'\\''";
    } else {
      out += c;
    }
  }
  return out + "'";
}

#endif

std::size_t find_assignment(std::string_view rule) {
  bool quoted = false;
  for (std::size_t i = 0; i < rule.size(); ++i) {
    if (rule[i] == '=' && !quoted) return i;
    if (rule[i] == '"') quoted = !quoted;
    if (rule[i] == '\\' && quoted) ++i;
  }
  return std::string_view::npos;
}

std::string lowercase(std::string_view raw) {
  std::string out(raw);
  for (char& c : out) {
    if (c >= 'A' && c <= 'Z') c = static_cast<char>(c - 'A' + 'a');
  }
  return out;
}

std::size_t edit_distance(std::string_view a, std::string_view b) {
  std::vector<std::size_t> older(b.size() + 1);
  std::vector<std::size_t> old(b.size() + 1);
  std::vector<std::size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (std::size_t i = 1; i <= a.size(); ++i) {
    older.swap(old);
    old.swap(row);
    row[0] = i;
    for (std::size_t j = 1; j <= b.size(); ++j) {
      row[j] = std::min({old[j] + 1, row[j - 1] + 1, old[j - 1] + (a[i - 1] == b[j - 1] ? 0 : 1)});
      if (i > 1 && j > 1 && a[i - 1] == b[j - 2] && a[i - 2] == b[j - 1]) {
        row[j] = std::min(row[j], older[j - 2] + 1);
      }
    }
  }
  return row.back();
}

std::optional<std::string_view> closest(std::string_view typed,
                                        std::span<const std::string_view> candidates) {
  std::optional<std::string_view> best;
  std::size_t too_far = std::max<std::size_t>(1, typed.size() / 3) + 1;
  for (const std::string_view candidate : candidates) {
    if (const std::size_t distance = edit_distance(typed, candidate); distance < too_far) {
      too_far = distance;
      best = candidate;
    }
  }
  return best;
}

}  // namespace ferry::detail

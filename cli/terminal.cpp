#include "terminal.h"

#include <algorithm>

#include "base/fail.h"

namespace ferry::cli {
namespace {

namespace os = detail::os;

bool takes_colour(os::Stream stream) {
  return takes_escape_sequences(stream) && os::environment("NO_COLOR").empty();
}

/// This allocates nothing, since it also reports that memory has run out.
void print_labelled(std::string_view label, std::string_view coloured, std::string_view message) noexcept {
  print_message(takes_colour(os::Stream::error) ? coloured : label);
  print_message(message);
  print_message("\n");
}

bool is_shell_safe(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("_-+.,/:=@").find(c) != std::string_view::npos;
}

}  // namespace

bool use_colour() { return takes_colour(os::Stream::output); }

bool takes_escape_sequences(os::Stream stream) {
  return os::is_terminal(stream) && os::environment("TERM") != "dumb";
}

void print_result(std::string_view content) {
  const int code = os::print(os::Stream::output, content);
  if (code != 0) detail::fail_system(code, "write to", "standard output");
}

void print_message(std::string_view content) noexcept { os::print(os::Stream::error, content); }

void print_error(std::string_view message) noexcept {
  print_labelled("ferry: ", "\x1b[31mferry:\x1b[0m ", message);
}

void print_warning(std::string_view message) noexcept {
  print_labelled("ferry: warning: ", "\x1b[33mferry: warning:\x1b[0m ", message);
}

std::string shell_quoted(std::string_view raw) {
  if (!raw.empty() && raw[0] != '=' && std::ranges::all_of(raw, is_shell_safe)) return std::string(raw);
  const bool as_codes = detail::needs_escaping(raw);
  std::string out = as_codes ? "$'" : "'";
  for (const char c : raw) {
    if (as_codes && !is_shell_safe(c)) {
      out += detail::text("\\{:03o}", static_cast<unsigned>(static_cast<unsigned char>(c)));
    } else if (c == '\'') {
      out += "'\\''";
    } else {
      out += c;
    }
  }
  return out + "'";
}

}  // namespace ferry::cli

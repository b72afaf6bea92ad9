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

}  // namespace ferry::cli

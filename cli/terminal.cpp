#include "terminal.h"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>
#include <csignal>
#include <cstdlib>

#include "base/fail.h"

namespace ferry::cli {
namespace {

/// Returns 0 or the errno value.
int write_all(int descriptor, std::string_view content) noexcept {
  while (!content.empty()) {
    const ssize_t written = ::write(descriptor, content.data(), content.size());
    if (written >= 0) {
      content.remove_prefix(static_cast<std::size_t>(written));
    } else if (errno == EAGAIN) {
      // Another program has left the shared descriptor non-blocking.
      pollfd ready{descriptor, POLLOUT, 0};
      ::poll(&ready, 1, -1);
    } else if (errno != EINTR) {
      return errno;
    }
  }
  return 0;
}

bool takes_colour(int descriptor) {
  const char* no_colour = std::getenv("NO_COLOR");
  return is_terminal(descriptor) && (no_colour == nullptr || *no_colour == '\0');
}

/// Allocates nothing, since it also reports that memory has run out.
void print_labelled(std::string_view label, std::string_view coloured, std::string_view message) noexcept {
  print_message(takes_colour(STDERR_FILENO) ? coloured : label);
  print_message(message);
  print_message("\n");
}

bool is_shell_safe(char c) {
  return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || (c >= '0' && c <= '9') ||
         std::string_view("_-+.,/:=@").find(c) != std::string_view::npos;
}

}  // namespace

bool use_colour() { return takes_colour(STDOUT_FILENO); }

bool is_terminal(int descriptor) {
  const char* kind = std::getenv("TERM");
  return ::isatty(descriptor) != 0 && (kind == nullptr || std::string_view(kind) != "dumb");
}

void print_result(std::string_view content) {
  const int code = write_all(STDOUT_FILENO, content);
  if (code == EPIPE) die_by(SIGPIPE);
  if (code != 0) detail::fail_system(code, "write to", "standard output");
}

void print_message(std::string_view content) noexcept { write_all(STDERR_FILENO, content); }

void print_error(std::string_view message) noexcept {
  print_labelled("ferry: ", "\x1b[31mferry:\x1b[0m ", message);
}

void print_warning(std::string_view message) noexcept {
  print_labelled("ferry: warning: ", "\x1b[33mferry: warning:\x1b[0m ", message);
}

void die_by(int signal) {
  std::signal(signal, SIG_DFL);
  std::raise(signal);
  std::_Exit(128 + signal);  // It is blocked, or this is a container's first process.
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

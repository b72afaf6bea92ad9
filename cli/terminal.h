// Standard output and standard error. Results go to the first, everything else to the second.
#pragma once

#include <string>
#include <string_view>

#include "os/os.h"

namespace ferry::cli {

/// Returns true if standard output is a terminal and NO_COLOR does not forbid colour.
[[nodiscard]] bool use_colour();

/// Returns true if `stream` is a terminal that obeys escape sequences.
[[nodiscard]] bool takes_escape_sequences(detail::os::Stream stream);

/// Writes to standard output, or throws ErrorKind::io. If the reader has gone, the process ends silently.
void print_result(std::string_view content);

// These write to standard error, and never fail: there would be nowhere to say so.
void print_message(std::string_view content) noexcept;
void print_error(std::string_view message) noexcept;
void print_warning(std::string_view message) noexcept;

}  // namespace ferry::cli

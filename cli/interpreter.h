// Hands the process over to Python, for what only the Python package can do.
#pragma once

#include <span>
#include <string>
#include <string_view>

namespace ferry::cli {

/// Returns the Python that the command was installed for, which lies beside it unless pip used `--user`.
[[nodiscard]] std::string environment_python();

/// Becomes a Python that runs this same code again, from the extension, with fsspec to serve the URLs.
[[noreturn]] void restart_with_urls(std::span<const std::string_view> words, int status_on_error);

}  // namespace ferry::cli

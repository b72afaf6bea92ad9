// The `ferry edit` commands that `ferry devices` ends with.
#pragma once

#include <string>
#include <vector>

#include "ops/device_report.h"

namespace ferry::cli {

struct Fix {
  std::string purpose;  ///< "For a host with no GPU"
  std::string command;  ///< Quoted for a shell.
};

/// Alternatives, each of which leaves no stray and no wasteful view. None overwrites a file.
[[nodiscard]] std::vector<Fix> suggest_fixes(const std::string& file, const detail::DeviceReport& report);

}  // namespace ferry::cli

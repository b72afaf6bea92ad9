// Opening a file for a command that only reads it.
#pragma once

#include <string>

#include "graph/document.h"

namespace ferry::cli {

/// Warns if the file holds more than the checkpoint, since the command will not see that.
[[nodiscard]] detail::Document open_for_reading(const std::string& file);

}  // namespace ferry::cli

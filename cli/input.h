// Opening a command's input.
#pragma once

#include <filesystem>
#include <string>

#include "graph/document.h"

namespace ferry::cli {

/// The path of an input operand, for which `-` is the standard input.
[[nodiscard]] std::filesystem::path input_path(const std::string& operand);

/// For a command that only reads. Warns if the file holds more than the checkpoint.
[[nodiscard]] detail::Document open_for_reading(const std::string& file);

}  // namespace ferry::cli

// Opens a command's input.
#pragma once

#include <filesystem>
#include <string>

#include "tensorferry/checkpoint.h"

namespace ferry::cli {

/// Returns the path of an input operand, for which `-` is the standard input.
[[nodiscard]] std::filesystem::path input_path(const std::string& operand);

/// Opens the input of a command that only reads, and warns if the file holds more than the checkpoint.
[[nodiscard]] Checkpoint open_for_reading(const std::string& file);

/// Prints the warnings that have not been printed yet. Reading the rest of a folder can add some.
void print_new_warnings(const Checkpoint& checkpoint);

}  // namespace ferry::cli

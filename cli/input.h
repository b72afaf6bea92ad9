// Turns a command's words into paths, and opens its input.
#pragma once

#include <filesystem>
#include <string>

#include "command.h"
#include "tensorferry/checkpoint.h"

namespace ferry::cli {

/// Returns true if an input or the output is a URL that needs a UrlSystem.
[[nodiscard]] bool names_a_url(const Arguments& arguments);

/// Returns the path that a word stands for. That of a URL lacks its password and query, and stands for them
/// until another URL has the same path. So it is to be asked for just before it is used.
[[nodiscard]] std::filesystem::path file_path(const std::string& word);

/// Does the same for an input operand, for which `-` is the standard input.
[[nodiscard]] std::filesystem::path input_path(const std::string& operand);

/// Opens the input of a command that only reads, and warns if the file holds more than the checkpoint.
[[nodiscard]] Checkpoint open_for_reading(const std::string& file);

/// Prints the warnings that have not been printed yet. Reading the rest of a folder can add some.
void print_new_warnings(const Checkpoint& checkpoint);

}  // namespace ferry::cli

// `edit` and `convert` share these steps: they read the edits, apply them, save and report.
#pragma once

#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "command.h"
#include "tensorferry/checkpoint.h"

namespace ferry::cli {

inline constexpr Option kFormatOption{"--format", "FORMAT", "torch, safetensors, pickle or joblib."};

/// Returns the two sides of each LEFT=RIGHT that was given to `option`. For any other value, the error has
/// the complaint and the example.
[[nodiscard]] std::vector<std::pair<std::string, std::string>> assignments(
    const Arguments& arguments, std::string_view option, std::string_view example,
    std::string_view complaint = "needs something on each side of `=`");

/// Returns the format that `--format` names, if it was given.
[[nodiscard]] std::optional<OutputFormat> chosen_format(std::string_view command, const Arguments& arguments);

/// Returns a command's own options, followed by those of the edits.
[[nodiscard]] std::vector<Option> with_edit_options(std::vector<Option> own);

/// Throws for the wrong usage that can be found without opening the file.
void check_edit_options(std::string_view command, const Arguments& arguments);

/// Applies the edits that `arguments` ask for, saves the result and reports what changed. Only a dry run may
/// have no `out`.
void rewrite(Checkpoint& checkpoint, const Arguments& arguments,
             const std::optional<std::filesystem::path>& out, SaveOptions options);

}  // namespace ferry::cli

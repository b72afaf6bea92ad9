// Open, edit, write and report: what every command that takes EDITS shares.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

#include "command.h"
#include "graph/document.h"
#include "tensorferry/checkpoint.h"

namespace ferry::cli {

/// A command's own options, followed by those of the edits.
[[nodiscard]] std::vector<Option> with_edit_options(std::vector<Option> own);

/// Throws for wrong usage that shows without the file.
void check_edit_options(std::string_view command, const Arguments& arguments);

struct Destination {
  std::optional<std::filesystem::path> path;  ///< Only a dry run may have none.
  OutputFormat format = OutputFormat::torch;
  bool dry_run = false;
  std::optional<std::uint64_t> max_shard_size{};  ///< If set, `path` says where shards and their index go.
};

/// Applies the edits that `arguments` ask for, writes the result and reports what changed.
void rewrite(detail::Document& document, const Arguments& arguments, const Destination& destination);

}  // namespace ferry::cli

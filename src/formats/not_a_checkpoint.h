// Reports input that is not a checkpoint, and recognises the usual mistakes in downloading, copying and
// unpacking one.
#pragma once

#include <filesystem>
#include <optional>
#include <span>
#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// Throws an error that says what `source` seems to be. `head` is its first bytes.
[[noreturn]] void fail_unrecognised(const Source& source, std::string_view head);

/// Returns true if `head` starts what a failed download or copy leaves, such as a Git LFS pointer.
[[nodiscard]] bool is_failed_download(std::string_view head);

/// Returns what a file of this name is, such as "an ONNX model", if its ending belongs to another format.
[[nodiscard]] std::optional<std::string_view> foreign_format_named(const std::filesystem::path& name);

/// Throws if the records of a zip file, or the entries of a folder, show a format that is not read.
void refuse_foreign_zip(const Source& source, std::span<const std::string_view> names);
void refuse_foreign_folder(const std::filesystem::path& folder, std::span<const std::string> names);

/// Throws for a folder in which no checkpoint was found.
[[noreturn]] void fail_folder(const std::filesystem::path& folder, std::span<const std::string> unread);

/// Warns if the file at `path` is one rank's share of a model.
void warn_if_partitioned(const std::filesystem::path& path, Document& document);

}  // namespace ferry::detail

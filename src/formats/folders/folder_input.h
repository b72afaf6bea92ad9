// Opens a folder: a model's as its weights, and any other as the collection of the checkpoints in and below
// it.
#pragma once

#include <filesystem>
#include <functional>

#include "graph/document.h"
#include "tensorferry/error.h"

namespace ferry::detail {

void read_folder(const std::filesystem::path& folder, Document& document);

/// Opens a model's folder with its other checkpoints, whose names then stand beside the keys of its weights.
[[nodiscard]] Document open_whole_folder(const std::filesystem::path& folder);

struct CheckpointVisitor {
  std::function<void(const Document&)> opened;
  /// This gets the error of opening a checkpoint or a folder, or of `opened`.
  std::function<void(const std::string& name, const Error&)> unreadable;
};

/// Opens each checkpoint in and below a folder on its own, rival weights too. Returns what it passed over, as
/// Document::unexamined words it. Throws if there is no checkpoint.
std::vector<std::string> for_each_checkpoint(const std::filesystem::path& top,
                                             const CheckpointVisitor& visitor);

}  // namespace ferry::detail

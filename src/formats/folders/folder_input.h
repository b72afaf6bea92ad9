// Opens a folder: a model's as its weights, and any other as the collection of the checkpoints in and below
// it.
#pragma once

#include <filesystem>

#include "graph/document.h"

namespace ferry::detail {

void read_folder(const std::filesystem::path& folder, Document& document);

/// Opens a model's folder with its other checkpoints, whose names then stand beside the keys of its weights.
[[nodiscard]] Document open_whole_folder(const std::filesystem::path& folder);

}  // namespace ferry::detail

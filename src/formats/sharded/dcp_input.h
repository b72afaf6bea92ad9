// Reads a torch.distributed.checkpoint folder as the one nested dict that was saved, with no process group.
#pragma once

#include <filesystem>
#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

inline constexpr std::string_view kDcpMetadata = ".metadata";

/// `metadata` is the file at `path`.
void read_dcp(const std::filesystem::path& path, const Source& metadata, Document& document);

}  // namespace ferry::detail

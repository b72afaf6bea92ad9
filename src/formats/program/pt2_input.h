// Reads the `.pt2` archives of torch.export.save and AOTInductor, and the flat zip file that PyTorch 2.7 and
// earlier exported.
#pragma once

#include <optional>
#include <string_view>

#include "codec/zip_reader.h"
#include "graph/document.h"

namespace ferry::detail {

/// Returns the folder of the archive's records, or nullopt if the zip file is no such archive.
[[nodiscard]] std::optional<std::string_view> find_pt2_folder(const ZipReader& zip);

/// The root becomes the model's state dict. If there are several models, the root and each section have a key
/// for each of them.
void read_pt2(const ZipReader& zip, std::string_view folder, Document& document);

}  // namespace ferry::detail

// Reads a TorchScript archive, which may have the bytecode of the lite interpreter as well.
#pragma once

#include <string_view>

#include "codec/zip_reader.h"
#include "graph/document.h"

namespace ferry::detail {

/// `folder` holds data.pkl and constants.pkl. The module becomes the document's root.
void read_torchscript(const ZipReader& zip, std::string_view folder, Document& document);

}  // namespace ferry::detail

// Says whether stock `torch.load(weights_only=True)` accepts a file. That unpickler knows a fixed list of
// globals and only some opcodes, so it is far stricter about spelling than the allowlist of `ferry.load`.
#pragma once

#include "graph/document.h"
#include "tensorferry/check.h"

namespace ferry::detail {

/// Adds to `file` a violation for each obstacle, and the classes among them.
void check_weights_only(const Document& document, CheckReport::File& file);

/// Adds a violation if the file's name makes `torch.load` take it for another format.
void check_file_name(const Document& document, CheckReport::File& file);

}  // namespace ferry::detail

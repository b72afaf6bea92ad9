// Keeps large bytes values, such as the data of numpy arrays, out of the graph. Each becomes a Kind::file
// node, whose source is read only when the value is loaded or written.
#pragma once

#include "codec/pickle_reader.h"
#include "graph/document.h"

namespace ferry::detail {

/// Reads one pickle into the document, and returns its root. `cursor` reads `source`, which the document
/// keeps if a value is left in it.
[[nodiscard]] NodeId read_streamed_pickle(const SourcePtr& source, Cursor& cursor, Document& document,
                                          PickleOptions options = {});

/// Adds a bytes value that stays in its source.
[[nodiscard]] NodeId add_large_bytes(Document& document, SourcePtr bytes);

}  // namespace ferry::detail

// Makes the storages of a big-endian file read as little-endian, which is how a document holds them.
#pragma once

#include "graph/document.h"

namespace ferry::detail {

/// Has the elements of a storage swapped as they are read. Asking again for the same width changes nothing.
void read_as_big_endian(Document& document, StorageId id, DType dtype);

/// Does that to each storage whose file records no byte order, as PyTorch can be told to.
void assume_big_endian(Document& document);

}  // namespace ferry::detail

// Reads storages on their way to a device, one staging buffer at a time.
#pragma once

#include "bindings.h"
#include "io/transfer/staged_reader.h"

namespace ferry::python {

/// The document must outlive it.
struct StagedStorages {
  const Document* document;
  /// This gives each blob's storage, so that an error can name the tensors.
  std::vector<StorageId> storages;
  StagedReader blobs;
};

}  // namespace ferry::python

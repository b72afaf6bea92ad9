// Blobs on their way to a device, one staging buffer at a time.
#pragma once

#include "bindings.h"
#include "io/transfer/staged_reader.h"

namespace ferry::python {

/// The document must outlive it.
struct StagedStorages {
  const Document* document;
  std::vector<StorageId> storages;  ///< Of each blob, to name what is damaged.
  StagedReader blobs;
};

}  // namespace ferry::python

// Blobs on their way to a device, one staging buffer at a time.
#pragma once

#include "bindings.h"
#include "io/blob_windows.h"

namespace ferry::python {

/// The document must outlive it.
struct Windows {
  const Document* document;
  std::vector<StorageId> storages;  ///< Of each blob, to name what is damaged.
  BlobWindows blobs;
};

}  // namespace ferry::python

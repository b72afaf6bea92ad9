// A document's storages as LibTorch's, each on the device that the document now gives it.
#pragma once

#include <c10/core/Storage.h>

#include <vector>

#include "graph/document.h"

namespace ferry::detail {

/// By StorageId. Fails before it reads anything if the host lacks a device. `saved` are the file's devices.
[[nodiscard]] std::vector<c10::Storage> read_torch_storages(const Document& document,
                                                            const std::vector<Device>& saved);

}  // namespace ferry::detail

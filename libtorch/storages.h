// Reads a document's data into LibTorch's memory, on the host or on devices.
#pragma once

#include <ATen/core/Tensor.h>

#include <functional>
#include <span>
#include <vector>

#include "graph/document.h"
#include "io/transfer/staged_reader.h"

namespace ferry::detail {

/// Throws ErrorKind::device if this host lacks a device that the document gives to one of `storages`. `saved`
/// are the file's own devices, for the message.
void require_storage_devices(const Document& document, std::span<const StorageId> storages,
                             const std::vector<Device>& saved);

/// Reads each storage onto the device that the document now gives it, and returns them by StorageId. It
/// checks the devices before it reads anything.
[[nodiscard]] std::vector<c10::Storage> read_torch_storages(const Document& document,
                                                            const std::vector<Device>& saved);

/// Reads all of `reader` through one host buffer that suits `device`, and calls `take` with each slice and
/// its bytes, which may be on `device` already. `storages` has the storage of each blob, so that an error can
/// name what is damaged.
void for_each_slice(StagedReader reader, const Document& document, std::span<const StorageId> storages,
                    c10::Device device,
                    const std::function<void(const StagedReader::Slice&, const at::Tensor& bytes)>& take);

}  // namespace ferry::detail

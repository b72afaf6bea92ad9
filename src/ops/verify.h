// Checks tensor data against the file's checksums, and names what is damaged.
#pragma once

#include <span>
#include <string_view>

#include "graph/document.h"
#include "io/transfer/read_blobs.h"
#include "tensorferry/checkpoint.h"

namespace ferry::detail {

/// Blob `i` of the observer is storage `i`, and those beyond the storages are other records.
[[nodiscard]] VerifyReport verify_document(const Document& document, const Progress& progress = {},
                                           const BlobObserver& observe = {});

/// Reads `blobs[i]`, which holds bytes of `storages[i]`, as read_blobs() does. Throws as
/// fail_damaged_storage() does.
void read_storages(const Document& document, std::span<const StorageId> storages, std::span<const Blob> blobs,
                   std::span<std::byte* const> destinations, const ReadOptions& options);

/// Calls fail_damaged_storage() unless each of `storages` matches its checksum, where it has one.
void require_intact(const Document& document, std::span<const StorageId> storages,
                    const Progress& progress = {});

/// Throws ErrorKind::damaged, naming the tensors that use `storage`.
[[noreturn]] void fail_damaged_storage(const Document& document, StorageId storage, std::string_view cause);

}  // namespace ferry::detail

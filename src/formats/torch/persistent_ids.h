// Turns the persistent ids in a pickle of torch.save into storages.
#pragma once

#include <cstdint>
#include <string>
#include <unordered_map>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

/// Describes a storage that a pickle declares. The container format still has to supply its blob.
struct DeclaredStorage {
  std::string key;
  StorageId id = kNoStorage;
  std::uint64_t nbytes = 0;
  std::uint64_t item_size = 1;
};

/// Before PyTorch 0.4, a storage could be a range of another.
struct StorageView {
  StorageId base = kNoStorage;
  Extent range{};
};

using StorageViews = std::unordered_map<StorageId, StorageView>;

struct Declarations {
  std::vector<DeclaredStorage> storages;
  StorageViews views;
};

/// Replaces every persistent id from node `first` on, and adds the storages to the document.
[[nodiscard]] Declarations resolve_persistent_ids(Document& document, NodeId first);

/// Returns a storage's key as text, or nullopt if `node` cannot be one.
[[nodiscard]] std::optional<std::string> storage_key(const Graph& graph, NodeId node);

}  // namespace ferry::detail

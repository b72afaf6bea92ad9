// Loading in Python never runs a file's own bytes. This writes a fresh pickle from the validated graph, which
// names nothing but the functions of python/tensorferry/_loading/builders.py, and has storages as persistent
// ids.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

struct SanitizeOptions {
  /// What becomes of a class or function that is neither harmless nor trusted.
  enum class Unknown : std::uint8_t { error, placeholder, import };

  Unknown unknown = Unknown::error;
  std::set<std::string, std::less<>> trusted{};  ///< As "module.name".
  /// Let a CPU storage that is nothing but one plain tensor be supplied as that tensor, which is much faster.
  bool whole_tensors = true;
};

struct SanitizedPickle {
  std::string pickle;  ///< Its persistent ids are StorageIds.
  /// For each storage, the tensor to supply in its place, or kNoNode to supply an untyped storage.
  std::vector<NodeId> whole_tensors;
};

/// Throws ErrorKind::unsafe, listing classes and paths, if the options do not cover all that is needed.
[[nodiscard]] SanitizedPickle sanitize_pickle(const Document& document, const SanitizeOptions& options);

/// Where a loader puts a storage. Without storages of its own, a backend gets its tensors from the CPU.
[[nodiscard]] Device loading_device(const Storage& storage);

}  // namespace ferry::detail

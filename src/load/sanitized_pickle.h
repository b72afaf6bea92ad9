// Loading in Python never unpickles a file's own bytes. This writes a new pickle from the validated graph
// instead. The only globals in that pickle are the functions of python/tensorferry/_loading/builders.py, and
// storages are persistent ids.
#pragma once

#include <cstdint>
#include <set>
#include <string>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

struct SanitizeOptions {
  /// Says what to do with a class or function that is neither on the allowlist nor trusted.
  enum class Unknown : std::uint8_t { error, placeholder, import };

  Unknown unknown = Unknown::error;
  std::set<std::string, std::less<>> trusted{};  ///< Each has the form "module.name".
  /// If true, a CPU storage that holds exactly one plain tensor is handed to the unpickler as that tensor,
  /// which is much faster.
  bool whole_tensors = true;
};

struct SanitizedPickle {
  /// Its persistent ids are StorageIds, and then go on with the positions in `large_bytes`.
  std::string pickle;
  /// These bytes values are not in the pickle. The builders read each straight into its object.
  std::vector<SourcePtr> large_bytes;
  /// For each storage, this holds the tensor that its persistent id must load as, or kNoNode if it must load
  /// as an untyped storage.
  std::vector<NodeId> whole_tensors;
  std::vector<NodeId> placeholders;  ///< These callables, which may repeat, get placeholders.
};

/// Throws ErrorKind::unsafe, with a list of classes and paths, if the file needs something that the options
/// do not allow.
[[nodiscard]] SanitizedPickle sanitize_pickle(const Document& document, const SanitizeOptions& options);

/// Returns the device onto which a storage is loaded. It is the CPU for a backend that has no storages, whose
/// tensors are moved afterwards.
[[nodiscard]] Device loading_device(const Storage& storage);

}  // namespace ferry::detail

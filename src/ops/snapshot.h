// Copies a document's storages, so that it can be written while the originals change.
#pragma once

#include <cstdint>
#include <memory>
#include <optional>

#include "graph/document.h"
#include "io/memory/host_memory.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// Holds the memory for one snapshot at a time. Getting pages from the system costs more than filling them,
/// so a training loop should reuse it.
class SnapshotBuffer {
 public:
  /// Points the used storages of `document` at copies, which last until the next call of either method.
  void take(Document& document, const Progress& progress = {});

  /// Lets the system take the pages back if it runs short of memory. Until then, reusing them stays fast.
  void mark_reclaimable();

 private:
  std::optional<HostArena> arena_;
  std::uint64_t capacity_ = 0;
};

}  // namespace ferry::detail

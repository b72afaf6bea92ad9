// Applies the engine's exclusion rules to a LibTorch module.
#pragma once

#include "graph/document.h"
#include "load/exclusions.h"
#include "module_tree.h"
#include "tensorferry/torch/checkpoint.h"

namespace ferry::detail {

/// Parses the selectors of `.exclude`. Throws for one that selects none of `tensors`.
[[nodiscard]] KeySelectors checked_selectors(const std::vector<std::string>& exclude,
                                             const NamedTensors& tensors);

/// Returns the keys that are not loaded from the state dict at the document's root: those that `.exclude`
/// selects, and those that the file has fingerprints of. Throws if a tensor differs from its fingerprint.
[[nodiscard]] LeftOut keys_left_out(const NamedTensors& tensors, const Document& document,
                                    const LoadOptions& options);

}  // namespace ferry::detail

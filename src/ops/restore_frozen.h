// Puts back the frozen weights that `exclude_frozen` left out of a checkpoint.
//
// A fingerprint covers a tensor's dtype, shape and values, so the weights are found by their content alone.
// Their names in the pretrained file play no part, and a tensor that is found is thereby checked.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/document.h"
#include "tensorferry/progress.h"

namespace ferry::detail {

/// Returns true if the state dict at the root has an entry of fingerprints.
[[nodiscard]] bool leaves_out_frozen(const Document& document);

/// Implements Checkpoint::restore_frozen().
std::vector<std::string> restore_frozen(Document& document, std::span<const Document* const> pretrained,
                                        const Progress& progress);

}  // namespace ferry::detail

// Implements the edits that change devices: place and map.
#pragma once

#include <cstddef>
#include <set>
#include <utility>
#include <vector>

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Each pair is a node that a `place` rule selects, and the index of that rule.
using Placements = std::vector<std::pair<NodeId, std::size_t>>;

/// Matches the rules against the input's paths.
[[nodiscard]] Placements choose_placements(const Outline& outline, const Edits& edits, EditReport& report);

/// Gives storages, wrapper tensors and stored `torch.device` values their new devices. `outline` must
/// describe the document's current state. Values from the node `first_new` on were set by the user, and stay.
void move_devices(Document& document, const Outline& outline, const Edits& edits,
                  const Placements& placements, NodeId first_new, Transaction& transaction,
                  EditReport& report);

/// Moves storages to devices that a front end chose, by calling the user's mapping function itself. Wrapper
/// tensors follow their inner tensors.
void assign_devices(Document& document, std::span<const std::pair<StorageId, Device>> devices);

/// Returns the devices of the tensors, and the accelerators that stored `torch.device` values name.
[[nodiscard]] std::set<Device> devices_present(const Outline& outline);

}  // namespace ferry::detail

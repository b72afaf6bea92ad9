// Implements the edit that lets device strings follow a move, and says which names a move has outdated.
#pragma once

#include <optional>
#include <set>
#include <vector>

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Finds the names of devices in a document whose tensors have moved as `report` says.
class DeviceNames {
 public:
  DeviceNames(const Document& document, const Edits& edits, const EditReport& report);

  [[nodiscard]] const Outline& outline() const { return outline_; }

  /// Returns the device that an entry's string or tensor type names.
  [[nodiscard]] std::optional<Device> named_at(EntryId id) const;

  /// Returns true if code that reads `named` would now ask for another device than the tensors have.
  [[nodiscard]] bool is_outdated(const Device& named) const { return !destinations(named).empty(); }

  /// Returns the entries whose strings and tensor types may be changed, in order.
  [[nodiscard]] std::vector<EntryId> changeable() const;

  /// Returns the text that should replace that of such an entry, if it is outdated and one device took over.
  [[nodiscard]] std::optional<std::string> new_text(EntryId id) const;

 private:
  [[nodiscard]] std::set<Device> destinations(const Device& named) const;

  const Edits& edits_;
  const EditReport& report_;
  std::set<Device> present_;
  std::vector<Device> known_;
  Outline outline_;
};

/// Lets the strings follow the moves in `report`. Nodes from `first_new` on were set by the user, and stay.
void map_device_strings(Document& document, const Edits& edits, NodeId first_new, Transaction& transaction,
                        EditReport& report);

/// Returns the devices that are named by the strings which could follow a map.
[[nodiscard]] std::set<Device> devices_of_changeable_strings(const Document& document);

}  // namespace ferry::detail

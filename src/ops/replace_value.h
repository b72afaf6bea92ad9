// Puts another node at one path, for the edits that change single values.
#pragma once

#include "graph/outline.h"
#include "ops/transaction.h"

namespace ferry::detail {

/// Makes `owner` hold `value` in the place of `entry`. The owner of the root is kNoNode. The old node does
/// not change, since other places may hold it too.
void replace_value(Document& document, NodeId owner, const Entry& entry, NodeId value,
                   Transaction& transaction);

/// Does the same for an entry whose parent is as the outline lists it.
void replace_value(Document& document, const Outline& outline, EntryId id, NodeId value,
                   Transaction& transaction);

/// Returns the program whose root an entry is, or null. Only the devices within a program can be replaced.
[[nodiscard]] const Document* program_at(const Outline& outline, EntryId id);

}  // namespace ferry::detail

// Implements the edit that changes plain values and safetensors metadata.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/document.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

struct SetValue {
  std::string path;
  NodeId witness;  ///< The value is in the checkpoint for as long as this node is.
};

/// Applies the rules of `edits.set` in turn.
[[nodiscard]] std::vector<SetValue> set_values(Document& document, const Edits& edits,
                                               Transaction& transaction, EditReport& report);

/// The metadata is no part of the graph, so dropping an entry means setting it to null, before the other
/// rules. Returns nullopt if the edits drop none.
[[nodiscard]] std::optional<Edits> with_metadata_drops_as_rules(const Edits& edits);

/// Warns of those of the values that later edits have left out.
void warn_of_lost_values(const Document& document, const std::vector<SetValue>& values, EditReport& report);

}  // namespace ferry::detail

// Implements the edit that makes one path the whole checkpoint.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// A root path names one entry, or those keys of a dict that start with `prefix`, such as "encoder.".
struct RootChoice {
  EntryId entry = 0;
  std::string prefix{};
};

/// Fails if the path names nothing, or something that `removals` take out.
[[nodiscard]] RootChoice choose_root(const Outline& outline, const std::string& path,
                                     const std::vector<bool>& removals);

/// Returns the node of the new root, with the edits made so far. For a prefix it is a new dict, whose keys
/// have the prefix cut off.
[[nodiscard]] NodeId make_root(Document& document, const Outline& outline, const RootChoice& choice);

/// Returns a document whose root is the value at `path`, or nullopt if that is the root already. It borrows
/// from `document`, which does not change, and is only for reading.
[[nodiscard]] std::optional<Document> rooted_view(const Document& document, const std::string& path);

}  // namespace ferry::detail

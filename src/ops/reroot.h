// The edit that makes one path the whole checkpoint.
#pragma once

#include <string>
#include <vector>

#include "graph/outline.h"

namespace ferry::detail {

/// What a root path names: one entry, or those keys of a dict that start with `prefix`, such as "encoder.".
struct RootChoice {
  EntryId entry = 0;
  std::string prefix{};
};

/// Fails if the path names nothing, or something that `removals` take out.
[[nodiscard]] RootChoice choose_root(const Outline& outline, const std::string& path,
                                     const std::vector<bool>& removals);

/// The node of the new root, as the document is now. For a prefix it is a new dict, with the prefix cut off.
[[nodiscard]] NodeId make_root(Document& document, const Outline& outline, const RootChoice& choice);

}  // namespace ferry::detail

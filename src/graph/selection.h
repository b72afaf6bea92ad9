// Applies selectors to an outline.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/outline.h"
#include "graph/selector.h"

namespace ferry::detail {

/// Returns the topmost entries that `selector` selects. If there are none, it throws ErrorKind::no_match with
/// the nearest paths.
[[nodiscard]] std::vector<EntryId> select_tops(const Outline& outline, const Selector& selector);

[[nodiscard]] bool selects_anything(const Outline& outline, const Selector& selector);

/// Returns the topmost entries of each selector, in one walk. A selector that matches nothing has none.
[[nodiscard]] std::vector<std::vector<EntryId>> find_tops(const Outline& outline,
                                                          std::span<const std::string> selectors);

/// Does the same, but throws as select_tops() does.
[[nodiscard]] std::vector<std::vector<EntryId>> select_each(const Outline& outline,
                                                            std::span<const std::string> selectors);

/// Returns the entries of the subtrees at `tops` that are not flagged in `selected` yet, and flags them. It
/// follows second paths as select_subtrees() does.
std::vector<EntryId> flag_subtrees(const Outline& outline, std::vector<EntryId> tops,
                                   std::vector<bool>& selected);

/// Returns a flag for each entry, which is true if a selector selects it. Selecting the second path to a
/// container selects its contents, which are listed under the first.
[[nodiscard]] std::vector<bool> select_subtrees(const Outline& outline,
                                                std::span<const std::string> selectors);

/// Throws the error for a selector that matches nothing.
[[noreturn]] void fail_no_match(const Outline& outline, const Selector& selector);

/// Throws the same error for a walk that has no outline. `paths` are those that exist in `subject`.
[[noreturn]] void fail_no_match(std::string_view subject, const Selector& selector,
                                std::span<const std::string> paths);

}  // namespace ferry::detail

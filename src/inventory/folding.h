// Joins the paths of repeated layers, as in `layers.{0..31}.mlp.weight`.
#pragma once

#include <span>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::detail {

struct FoldInput {
  std::string_view path;
  std::string traits;  ///< Only paths with equal traits are joined.
};

struct Fold {
  /// The numbers that vary are spelled as a shell expands them, or as `*` where that would name other paths.
  std::string path;
  std::vector<std::size_t> members;  ///< These are positions in the input.
};

/// Returns the folds in the order of their first members. A number counts if it is a whole level of a path,
/// or ends one after an underscore.
[[nodiscard]] std::vector<Fold> fold_paths(std::span<const FoldInput> inputs);

/// Returns a fold for each input.
[[nodiscard]] std::vector<Fold> unfolded_paths(std::span<const FoldInput> inputs);

}  // namespace ferry::detail

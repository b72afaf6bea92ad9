// Finds the state dict within a checkpoint, and remembers where it was for the sake of error hints.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "ops/state_dict.h"

namespace ferry::detail {

/// Says how the keys of a state dict relate to the paths of the file that it came from.
struct StateOrigin {
  using Layout = ModuleLayout;

  /// The paths within the state dict start with this, such as "state_dict/" or "state_dict/encoder.".
  std::string path_prefix{};
  Layout layout = Layout::dict;
  std::vector<std::string>
      left_behind{};  ///< These are the paths of a program's weights that are in no state dict.
  std::vector<std::string> dropped{};  ///< The state dict would have these keys but for `keep` and `drop`.

  /// Returns the `root` that selects the keys of the submodule with the dotted name `submodule`.
  [[nodiscard]] std::string root_of(std::string_view submodule) const;
};

/// Returns StateOrigin::path_prefix for `root`, before that edit is made. Throws as the edit would.
[[nodiscard]] std::string root_path_prefix(const Document& document, const std::optional<std::string>& root);

/// Returns StateOrigin::dropped for `edits`, before they are made. The keys have the names that `rename` and
/// `root` would give them. The document is left as it was.
[[nodiscard]] std::vector<std::string> dropped_keys(Document& document, const Edits& edits);

/// This is asked about each tensor of a scripted module, and returns true if it should be loaded. The file
/// cannot tell a buffer that is not persistent, and the module may have a buffer where the file has a plain
/// attribute.
using WantsTensor = std::function<bool(const ModuleTensor& tensor)>;

/// If the document's root is a program or a pickled module, replaces it with its state dict. Any other object
/// that is not a mapping is replaced with a dict of its attributes. `origin` notes what was found.
void flatten_to_state_dict(Document& document, const WantsTensor& wants, StateOrigin& origin);

/// Returns a warning if some of a program's weights are not loaded.
[[nodiscard]] std::vector<std::string> left_behind_warnings(const Document& document,
                                                            const StateOrigin& origin);

}  // namespace ferry::detail

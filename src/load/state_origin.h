// Finds the state dict within a checkpoint, and remembers where it was for the sake of error hints.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <string_view>

#include "graph/document.h"

namespace ferry::detail {

/// Says how the keys of a state dict relate to the paths of the file that it came from.
struct StateOrigin {
  enum class Layout : std::uint8_t { dict, pickled_module, scripted_module };

  /// The paths within the state dict start with this, such as "state_dict/" or "state_dict/encoder.".
  std::string path_prefix{};
  Layout layout = Layout::dict;

  /// Returns the `root` that selects the keys of the submodule with the dotted name `submodule`.
  [[nodiscard]] std::string root_of(std::string_view submodule) const;
};

/// Returns StateOrigin::path_prefix for `root`, before that edit is made. Throws as the edit would.
[[nodiscard]] std::string root_path_prefix(const Document& document, const std::optional<std::string>& root);

/// If the document's root is a pickled module or a TorchScript module, replaces it with its state dict. Any
/// other object that is not a mapping is replaced with a dict of its attributes. Returns the layout it found.
StateOrigin::Layout flatten_to_state_dict(Document& document);

}  // namespace ferry::detail

// A stray is a tensor on another device than the weights that it belongs with. This is the one rule for
// finding strays, in files and in live models.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <string_view>
#include <utility>
#include <vector>

#include "tensorferry/inventory.h"

namespace ferry::detail {

using ScopeId = std::uint32_t;
inline constexpr ScopeId kNoScope = std::numeric_limits<ScopeId>::max();

/// True if a module or container is named like a second copy of the weights, such as an EMA or a teacher.
/// Such a copy is often kept on another device on purpose, so it counts as a model of its own.
[[nodiscard]] bool names_a_copy(std::string_view name);

/// True for the names among those that stand for a running average. Only these count in a live model, where a
/// teacher on the CPU is more likely to have been forgotten, and is about to be called.
[[nodiscard]] bool names_an_average(std::string_view name);

/// The modules and containers that hold an inventory's rows. Scope 0 is the root, and counts as a model.
struct ScopeTree {
  struct Scope {
    ScopeId parent = 0;
    bool is_model = false;  ///< Its weights are judged apart from those of the enclosing scopes.
  };

  std::vector<Scope> scopes{Scope{0, true}};  ///< A parent precedes its children.
  std::vector<ScopeId> of_row;                ///< A row with kNoScope is left out of the rule.

  /// Pairs the row of a gradient or of optimizer state with the row of its parameter, where that is known.
  std::vector<std::pair<std::size_t, std::size_t>> companions;

  ScopeId add(ScopeId parent, bool is_model) {
    scopes.push_back({parent, is_model});
    return static_cast<ScopeId>(scopes.size() - 1);
  }

  /// Adds the scope of a module that the module `parent` holds under `name`, in a file.
  ScopeId add_submodule(ScopeId parent, std::string_view name) { return add(parent, names_a_copy(name)); }

  /// Does the same in a live model.
  ScopeId add_live_submodule(ScopeId parent, std::string_view name) {
    return add(parent, names_an_average(name));
  }
};

/// Sets `belongs_on` of each stray, in linear time. Weights are the rows with Role::parameter, and the home
/// of a module or a model is the device that holds most bytes of them.
///
/// - A weight belongs on its module's home. That must be its model's home, unless both are accelerators:
///   models are split over those on purpose.
/// - Optimizer state may be wherever any weights belong. A row in `companions` belongs with its parameter.
/// - Bookkeeping may be anywhere.
/// - Anything else is judged by the nearest enclosing scope that has weights. It may be wherever they belong.
void mark_strays(std::span<TensorRow> rows, const ScopeTree& tree);

}  // namespace ferry::detail

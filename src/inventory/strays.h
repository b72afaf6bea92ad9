// The one rule for strays, for files and live models alike.
#pragma once

#include <cstdint>
#include <limits>
#include <span>
#include <utility>
#include <vector>

#include "tensorferry/inventory.h"

namespace ferry::detail {

using ScopeId = std::uint32_t;
inline constexpr ScopeId kNoScope = std::numeric_limits<ScopeId>::max();

/// The modules and containers that hold an inventory's rows. Scope 0 is the root, and counts as a model.
struct ScopeTree {
  struct Scope {
    ScopeId parent = 0;
    bool is_model = false;  ///< Its weights have a home of their own, like those of an EMA copy.
  };

  std::vector<Scope> scopes{Scope{0, true}};  ///< A parent precedes its children.
  std::vector<ScopeId> of_row;                ///< A row with kNoScope is left out of the rule.

  /// Pairs of a row and the parameter's row that it belongs with, where that is known exactly.
  std::vector<std::pair<std::size_t, std::size_t>> companions;

  ScopeId add(ScopeId parent, bool is_model) {
    scopes.push_back({parent, is_model});
    return static_cast<ScopeId>(scopes.size() - 1);
  }
};

/// Sets `belongs_on` of each stray, in linear time. Weights are the rows with Role::parameter, and the home
/// of a module or a model is the device that holds most bytes of them.
///
/// - A weight belongs on its module's home. That must be its model's home, unless both are accelerators:
///   models are split over those on purpose.
/// - Optimizer state may be wherever any weights belong. A companion belongs where its parameter is.
/// - Bookkeeping may be anywhere.
/// - Anything else may be wherever the weights of the nearest enclosing scope that has some belong.
void mark_strays(std::span<TensorRow> rows, const ScopeTree& tree);

}  // namespace ferry::detail

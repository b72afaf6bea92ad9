// Decides which dtype each tensor gets, from `cast` and `cast_rules`.
#pragma once

#include <optional>
#include <unordered_map>
#include <vector>

#include "graph/outline.h"
#include "ops/cast.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

class CastChoice {
 public:
  /// Matches the rules against the input's paths. Both arguments have to outlive this.
  CastChoice(const Outline& input, const Edits& edits, EditReport& report);

  /// Returns the tensors that change, and counts them. `outline` has to describe the document's current
  /// state.
  [[nodiscard]] CastTargets decide(const Outline& outline, EditReport& report) const;

 private:
  struct Wish {
    std::size_t rank = 0;   ///< This is 0 for `cast`, and otherwise one more than the index of the rule.
    bool is_named = false;  ///< If true, the rule names the tensor itself, and not what holds it.
  };
  using Wishes = std::unordered_map<NodeId, Wish>;

  [[nodiscard]] std::optional<DType> dtype_of(const Wish& wish) const;
  [[nodiscard]] Wishes wishes_with_ties(const Outline& outline, EditReport& report) const;
  void warn_of_rounded_scales(const CastTargets& targets, EditReport& report) const;

  const Outline& input_;
  const Graph& graph_;
  const Edits& edits_;
  std::vector<Wish> wishes_;  ///< There is one for each entry of the input.
};

}  // namespace ferry::detail

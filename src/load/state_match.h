// Matches a checkpoint's keys and shapes against those that a module expects.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "graph/document.h"
#include "load/api_language.h"
#include "load/state_origin.h"

namespace ferry::detail {

/// One key of a module's state dict.
struct StateSlot {
  std::string key;
  std::optional<std::vector<std::int64_t>> shape{};  ///< Without a shape, the slot takes any value.
  std::uint64_t tie =
      0;  ///< Slots that are one tensor have the same number here. 0 means that it is not tied.
  bool optional = false;          ///< The checkpoint may lack the key.
  bool skips_mismatched = false;  ///< A tensor of another shape is passed over, and is no error.
};

struct StateMatch {
  std::vector<NodeId> values;        ///< This has the checkpoint's value for each slot, or kNoNode.
  std::vector<std::string> missing;  ///< A slot that is tied to one with a value is not missing.
  std::vector<std::string> unexpected;
  /// These slots have no value because the caller left it out, so `strict` does not object to them.
  std::vector<std::string> skipped{};
  /// Each pair is the key of a tensor that was passed over for its shape, and a clause with both shapes.
  std::vector<std::pair<std::string, std::string>> mismatched{};
};

/// Returns what follows the last dot of a key, which is the value's name within its own module.
[[nodiscard]] std::string_view attribute_name(std::string_view key);

/// Returns true for the key of BatchNorm's counter. Files that are older than the counter lack it, and
/// PyTorch accepts them, so it is never reported as missing.
[[nodiscard]] bool is_batch_counter(std::string_view key);

/// Matches `slots` with the state dict at the document's root. Throws ErrorKind::mismatch, with a list of
/// everything that is wrong, for a wrong shape and, if `strict`, for any missing or unexpected key.
[[nodiscard]] StateMatch match_state(const Document& document, std::span<const StateSlot> slots, bool strict,
                                     const StateOrigin& origin, ApiLanguage language);

}  // namespace ferry::detail

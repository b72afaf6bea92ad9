// Matches a checkpoint's keys and shapes against those that a module expects.
#pragma once

#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <vector>

#include "graph/document.h"
#include "load/host_devices.h"

namespace ferry::detail {

/// One key of a module's state dict.
struct StateSlot {
  std::string key;
  std::optional<std::vector<std::int64_t>> shape{};  ///< None if any value will do.
  std::uint64_t tie = 0;                             ///< Equal for slots that are one tensor. 0 is no tie.
  bool optional = false;                             ///< Older checkpoints lack it, and that is no mistake.
};

struct StateMatch {
  std::vector<NodeId> values;        ///< For each slot, what the checkpoint holds for it, or kNoNode.
  std::vector<std::string> missing;  ///< A slot that is tied to one with a value is not missing.
  std::vector<std::string> unexpected;
};

/// The document's root is the state dict. `lead` is what precedes its keys in the file's own paths. Throws
/// ErrorKind::mismatch, listing all that is wrong, for any wrong shape and, if `strict`, for any other key.
[[nodiscard]] StateMatch match_state(const Document& document, std::span<const StateSlot> slots, bool strict,
                                     std::string_view lead = {}, ApiLanguage language = ApiLanguage::python);

}  // namespace ferry::detail

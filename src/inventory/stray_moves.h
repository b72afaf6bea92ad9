// Finds a few edits that move every stray to its weights, and move nothing else.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "inventory/inventory.h"
#include "tensorferry/device.h"

namespace ferry::detail {

struct StrayMoves {
  DeviceMap::Pairs map;
  std::vector<std::pair<std::string, Device>> place;

  [[nodiscard]] bool empty() const { return map.empty() && place.empty(); }
};

/// The result is empty if no short list of edits will do, as when a stray shares its storage with a tensor
/// that has to stay. Every selector is tried on the outline, since a path used as a selector can select more
/// than itself.
[[nodiscard]] StrayMoves plan_stray_moves(const Outline& outline, const Listing& listing);

}  // namespace ferry::detail

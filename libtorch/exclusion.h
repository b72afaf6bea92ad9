// Selectors of a module's keys that are neither saved nor needed.
#pragma once

#include <algorithm>
#include <span>
#include <string>
#include <vector>

#include "graph/selection.h"

namespace ferry::detail {

class Exclusion {
 public:
  /// Fails for a selector that matches none of `keys`.
  Exclusion(const std::vector<std::string>& selectors, std::span<const std::string> keys) {
    for (const std::string& text : selectors) {
      const Selector& selector = selectors_.emplace_back(text);
      if (std::ranges::none_of(keys, [&](const std::string& key) { return selects(selector, key); }))
        fail_no_match("the module", selector, keys);
    }
  }

  [[nodiscard]] bool operator()(std::string_view key) const {
    return std::ranges::any_of(selectors_, [&](const Selector& selector) { return selects(selector, key); });
  }

 private:
  static bool selects(const Selector& selector, std::string_view key) {
    return selector.selects(selector.step(selector.start(), Segment::name(key)));
  }

  std::vector<Selector> selectors_;
};

}  // namespace ferry::detail

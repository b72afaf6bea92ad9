#include "inventory/stray_moves.h"

#include <algorithm>
#include <map>
#include <optional>

#include "base/devices.h"
#include "graph/selection.h"
#include "tensorferry/error.h"

namespace ferry::detail {
namespace {

/// If there are at most this many strays, each is placed by its own path, which is the easiest to read and to
/// adapt.
constexpr std::size_t kMaxNamedStrays = 3;
constexpr std::size_t kMaxRules = 8;
constexpr std::size_t kMaxAncestors = 4;

class MovePlanner {
 public:
  MovePlanner(const Outline& outline, const Listing& listing) : outline_(outline), listing_(listing) {}

  StrayMoves plan() {
    if (!decide_targets()) return {};
    const bool few = pending_.size() <= kMaxNamedStrays;
    if (!few) map_whole_devices();
    while (!pending_.empty()) {
      if (moves_.place.size() == kMaxRules || !place_first_pending(few)) return {};
    }
    return std::move(moves_);
  }

 private:
  /// Chooses each row's target device. Returns false if two tensors of one storage belong on different
  /// devices.
  bool decide_targets() {
    std::map<StorageId, const Device*> moving;
    for (const TensorRow& row : listing_.rows) {
      if (row.belongs_on && row.storage) moving.try_emplace(*row.storage, &*row.belongs_on);
    }
    for (std::size_t i = 0; i < listing_.rows.size(); ++i) {
      const TensorRow& row = listing_.rows[i];
      const Device& own = row.belongs_on ? *row.belongs_on : row.device;
      const auto shared = row.storage ? moving.find(*row.storage) : moving.end();
      targets_.push_back(shared == moving.end() ? &own : shared->second);
      if (*targets_.back() != own && row.role != Role::bookkeeping) return false;
      if (row.belongs_on) pending_.push_back(i);
    }
    return true;
  }

  /// Maps each device that holds nothing but strays with one target.
  void map_whole_devices() {
    std::map<Device, const Device*> target_of;  // A target is null if the device's tensors disagree.
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      const Device*& target = target_of.try_emplace(listing_.rows[i].device, targets_[i]).first->second;
      if (target != nullptr && *target != *targets_[i]) target = nullptr;
    }
    for (const auto& found : target_of) {
      const Device& from = found.first;
      if (moves_.map.size() == kMaxRules) return;
      if (found.second == nullptr || *found.second == from) continue;
      // Mapping a bare `cuda` would also move every `cuda:N`.
      const auto is_matched = [&from](const auto& other) { return matches(from, other.first); };
      if (std::ranges::count_if(target_of, is_matched) > 1) continue;
      moves_.map.emplace_back(from, *found.second);
      std::erase_if(pending_, [&](std::size_t row) { return listing_.rows[row].device == from; });
    }
  }

  /// Returns the entry's path with `*` in place of each index. If `last` is not empty, it replaces the last
  /// segment.
  [[nodiscard]] std::string with_any_index(EntryId id, std::string_view last = {}) const {
    std::vector<EntryId> steps;
    for (EntryId step = id; step != 0; step = outline_[step].parent) steps.push_back(step);
    std::reverse(steps.begin(), steps.end());
    std::string selector;
    for (const EntryId step : steps) {
      if (!selector.empty()) selector += '/';
      if (step == id && !last.empty()) {
        selector += last;
      } else if (outline_[step].segment.type == Segment::Type::index) {
        selector += '*';
      } else {
        append_segment(selector, outline_[step].segment);
      }
    }
    return selector;
  }

  /// Returns selectors that select the entry, narrowest first.
  [[nodiscard]] std::vector<std::string> selectors_for(EntryId id) const {
    std::vector<std::string> selectors{outline_.path(id), with_any_index(id)};
    const std::string key = outline_[id].segment.plain();
    if (const std::size_t dot = key.rfind('.'); dot != std::string::npos) {
      const std::string suffix = key.substr(dot);
      const bool is_word =
          suffix.find_first_not_of("._abcdefghijklmnopqrstuvwxyz0123456789") == std::string::npos;
      if (is_word) selectors.push_back(with_any_index(id, "*" + suffix));
    }
    for (std::size_t up = 0; id != 0 && outline_[id].parent != 0 && up < kMaxAncestors; ++up) {
      id = outline_[id].parent;
      selectors.push_back(outline_.path(id));
    }
    return selectors;
  }

  /// Returns the entries that `selector` selects, or nullopt if one of them belongs on a device other than
  /// `target`.
  [[nodiscard]] std::optional<std::vector<bool>> try_selector(const std::string& selector,
                                                              const Device& target) const {
    std::vector<bool> selected;
    try {
      selected = select_subtrees(outline_, {&selector, 1});
    } catch (const Error&) {
      return std::nullopt;  // It matches nothing, or is deeper than a selector may be.
    }
    for (std::size_t i = 0; i < targets_.size(); ++i) {
      if (selected[listing_.entries[i]] && *targets_[i] != target && !targets_[i]->is_meta())
        return std::nullopt;
    }
    return selected;
  }

  bool place_first_pending(bool narrowest) {
    const Device& target = *targets_[pending_.front()];
    std::string best;
    std::vector<std::size_t> fewest_left = pending_;
    for (const std::string& selector : selectors_for(listing_.entries[pending_.front()])) {
      const std::optional<std::vector<bool>> selected = try_selector(selector, target);
      if (!selected) continue;
      std::vector<std::size_t> left = pending_;
      std::erase_if(left, [&](std::size_t row) { return (*selected)[listing_.entries[row]]; });
      if (left.size() >= fewest_left.size()) continue;
      best = selector;
      fewest_left = std::move(left);
      if (narrowest || fewest_left.empty()) break;
    }
    if (best.empty()) return false;
    moves_.place.emplace_back(std::move(best), target);
    pending_ = std::move(fewest_left);
    return true;
  }

  const Outline& outline_;
  const Listing& listing_;
  std::vector<const Device*> targets_;  ///< The device that each row must end up on.
  std::vector<std::size_t> pending_;    ///< The strays that no edit moves yet.
  StrayMoves moves_;
};

}  // namespace

StrayMoves plan_stray_moves(const Outline& outline, const Listing& listing) {
  return MovePlanner(outline, listing).plan();
}

}  // namespace ferry::detail

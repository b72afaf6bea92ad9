#include "inventory/strays.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>
#include <utility>

namespace ferry::detail {
namespace {

using DeviceId = std::uint32_t;
constexpr DeviceId kNowhere = std::numeric_limits<DeviceId>::max();

/// A set of devices in one word, which keeps the rule linear. Devices beyond the 63rd count as one.
using DeviceSet = std::uint64_t;
DeviceSet only(DeviceId device) { return DeviceSet{1} << std::min<DeviceId>(device, 63); }

class StrayRule {
 public:
  StrayRule(std::span<TensorRow> rows, const ScopeTree& tree)
      : rows_(rows), tree_(tree), model_of_(tree.scopes.size()), settled_(tree.scopes.size()) {
    std::unordered_map<std::string_view, DeviceId> ids;
    for (std::size_t row = 0; row < rows.size(); ++row) {
      const Device& device = rows[row].device;
      const auto [found, is_new] = ids.try_emplace(device.str(), static_cast<DeviceId>(ids.size()));
      if (is_new) devices_.push_back(device);
      device_of_.push_back(found->second);
      if (rows[row].role == Role::parameter && tree.of_row[row] != kNoScope) weights_.push_back(row);
    }
    for (ScopeId scope = 1; scope < tree.scopes.size(); ++scope) {
      model_of_[scope] = tree.scopes[scope].is_model ? scope : model_of_[tree.scopes[scope].parent];
    }
  }

  void apply() {
    if (devices_.size() < 2 || weights_.empty()) return;
    judge_weights();
    spread_settled_weights();
    judge_the_rest();
    for (const auto& [row, parameter] : tree_.companions) {
      const Device& home = rows_[parameter].device;
      rows_[row].belongs_on = rows_[row].device == home ? std::nullopt : std::optional(home);
    }
  }

 private:
  /// Where the weights in a scope and below it belong.
  struct Settled {
    DeviceSet devices = 0;
    DeviceId first = kNowhere;
    std::size_t first_row = std::numeric_limits<std::size_t>::max();

    void include(const Settled& other) {
      devices |= other.devices;
      if (other.first_row >= first_row) return;
      first = other.first;
      first_row = other.first_row;
    }
  };

  /// Per scope, the device with most bytes of the weights that `owner_of` assigns to it.
  template <typename OwnerOf>
  [[nodiscard]] std::vector<DeviceId> homes(OwnerOf owner_of) const {
    std::map<std::pair<ScopeId, DeviceId>, std::uint64_t> tally;
    for (const std::size_t row : weights_) {
      tally[{owner_of(tree_.of_row[row]), device_of_[row]}] += rows_[row].nbytes + 1;
    }
    std::vector<DeviceId> home(tree_.scopes.size(), kNowhere);
    std::vector<std::pair<std::uint64_t, bool>> best(tree_.scopes.size());
    for (const auto& [key, nbytes] : tally) {
      // In a draw the accelerator wins: tensors are left behind on the CPU, not the other way round.
      const std::pair score(nbytes, devices_[key.second].is_accelerator());
      if (score <= best[key.first]) continue;
      best[key.first] = score;
      home[key.first] = key.second;
    }
    return home;
  }

  void judge_weights() {
    const std::vector<DeviceId> module_homes = homes([](ScopeId scope) { return scope; });
    const std::vector<DeviceId> model_homes = homes([this](ScopeId scope) { return model_of_[scope]; });
    for (const std::size_t row : weights_) {
      const ScopeId scope = tree_.of_row[row];
      const DeviceId of_module = module_homes[scope];
      const DeviceId of_model = model_homes[model_of_[scope]];
      const bool may_split = devices_[of_module].is_accelerator() && devices_[of_model].is_accelerator();
      const DeviceId home = may_split ? of_module : of_model;
      if (device_of_[row] != home) rows_[row].belongs_on = devices_[home];
      settled_[scope].include({only(home), home, row});
    }
  }

  /// Upwards as far as the enclosing model, then downwards to the scopes that have no weights.
  void spread_settled_weights() {
    std::vector<Settled> with_inner_models = settled_;
    for (std::size_t scope = settled_.size(); scope-- > 1;) {
      const ScopeTree::Scope& place = tree_.scopes[scope];
      if (!place.is_model) settled_[place.parent].include(settled_[scope]);
      with_inner_models[place.parent].include(with_inner_models[scope]);
    }
    anywhere_ = with_inner_models[0];
    for (std::size_t scope = 0; scope < settled_.size(); ++scope) {
      if (settled_[scope].devices == 0) settled_[scope] = with_inner_models[scope];
      if (settled_[scope].devices == 0) settled_[scope] = settled_[tree_.scopes[scope].parent];
    }
  }

  void judge_the_rest() {
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      const Role role = rows_[row].role;
      if (role == Role::parameter || role == Role::bookkeeping || tree_.of_row[row] == kNoScope) continue;
      const Settled& weights = role == Role::optimizer_state ? anywhere_ : settled_[tree_.of_row[row]];
      if ((weights.devices & only(device_of_[row])) == 0) rows_[row].belongs_on = devices_[weights.first];
    }
  }

  std::span<TensorRow> rows_;
  const ScopeTree& tree_;
  std::vector<Device> devices_;
  std::vector<DeviceId> device_of_;
  std::vector<std::size_t> weights_;
  std::vector<ScopeId> model_of_;
  std::vector<Settled> settled_;
  Settled anywhere_;
};

}  // namespace

void mark_strays(std::span<TensorRow> rows, const ScopeTree& tree) { StrayRule(rows, tree).apply(); }

}  // namespace ferry::detail

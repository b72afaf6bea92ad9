#include "inventory/strays.h"

#include <algorithm>
#include <map>
#include <string_view>
#include <unordered_map>
#include <utility>

#include "inventory/names.h"

namespace ferry::detail {
namespace {

using DeviceId = std::uint32_t;
constexpr DeviceId kNoDevice = std::numeric_limits<DeviceId>::max();

/// A bit set of devices, which keeps the rule linear in time. Devices beyond the 63rd share one bit.
using DeviceSet = std::uint64_t;
DeviceSet device_bit(DeviceId device) { return DeviceSet{1} << std::min<DeviceId>(device, 63); }

class StrayRule {
 public:
  StrayRule(std::span<TensorRow> rows, const ScopeTree& tree)
      : rows_(rows), tree_(tree), model_of_(tree.scopes.size()), weight_devices_(tree.scopes.size()) {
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
    propagate_weight_devices();
    judge_other_tensors();
    for (const auto& [row, parameter] : tree_.companions) {
      const Device& home = rows_[parameter].device;
      rows_[row].belongs_on = rows_[row].device == home ? std::nullopt : std::optional(home);
    }
  }

 private:
  /// The devices on which the weights in a scope and below it belong. `first` is that of the earliest row.
  struct WeightDevices {
    DeviceSet devices = 0;
    DeviceId first = kNoDevice;
    std::size_t first_row = std::numeric_limits<std::size_t>::max();

    void include(const WeightDevices& other) {
      devices |= other.devices;
      if (other.first_row >= first_row) return;
      first = other.first;
      first_row = other.first_row;
    }
  };

  /// Returns each scope's home: the device with most bytes of the weights that `owner_of` assigns to it.
  template <typename OwnerOf>
  [[nodiscard]] std::vector<DeviceId> homes(OwnerOf owner_of) const {
    std::map<std::pair<ScopeId, DeviceId>, std::uint64_t> tally;
    for (const std::size_t row : weights_) {
      tally[{owner_of(tree_.of_row[row]), device_of_[row]}] += rows_[row].nbytes + 1;
    }
    std::vector<DeviceId> home(tree_.scopes.size(), kNoDevice);
    std::vector<std::pair<std::uint64_t, bool>> best(tree_.scopes.size());
    for (const auto& [key, nbytes] : tally) {
      // An accelerator wins a tie, because tensors usually get left behind on the CPU.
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
      weight_devices_[scope].include({device_bit(home), home, row});
    }
  }

  /// Passes each scope's devices up as far as the enclosing model, and then down to scopes without weights.
  void propagate_weight_devices() {
    std::vector<WeightDevices> with_inner_models = weight_devices_;
    for (std::size_t scope = weight_devices_.size(); scope-- > 1;) {
      const ScopeTree::Scope& place = tree_.scopes[scope];
      if (!place.is_model) weight_devices_[place.parent].include(weight_devices_[scope]);
      with_inner_models[place.parent].include(with_inner_models[scope]);
    }
    all_weight_devices_ = with_inner_models[0];
    for (std::size_t scope = 0; scope < weight_devices_.size(); ++scope) {
      if (weight_devices_[scope].devices == 0) weight_devices_[scope] = with_inner_models[scope];
      if (weight_devices_[scope].devices == 0)
        weight_devices_[scope] = weight_devices_[tree_.scopes[scope].parent];
    }
  }

  void judge_other_tensors() {
    for (std::size_t row = 0; row < rows_.size(); ++row) {
      const Role role = rows_[row].role;
      if (role == Role::parameter || role == Role::bookkeeping || tree_.of_row[row] == kNoScope) continue;
      const WeightDevices& weights =
          role == Role::optimizer_state ? all_weight_devices_ : weight_devices_[tree_.of_row[row]];
      if ((weights.devices & device_bit(device_of_[row])) == 0)
        rows_[row].belongs_on = devices_[weights.first];
    }
  }

  std::span<TensorRow> rows_;
  const ScopeTree& tree_;
  std::vector<Device> devices_;
  std::vector<DeviceId> device_of_;
  std::vector<std::size_t> weights_;
  std::vector<ScopeId> model_of_;
  std::vector<WeightDevices> weight_devices_;
  WeightDevices all_weight_devices_;
};

}  // namespace

bool names_a_copy(std::string_view name) {
  return names_an_average(name) || has_word(name, {"swa", "shadow", "teacher"});
}

bool names_an_average(std::string_view name) { return has_word(name, {"ema", "averaged"}); }

void mark_strays(std::span<TensorRow> rows, const ScopeTree& tree) { StrayRule(rows, tree).apply(); }

}  // namespace ferry::detail

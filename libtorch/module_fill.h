// Fills a module's tensors from a state dict.
#pragma once

#include <optional>
#include <string>
#include <unordered_map>
#include <vector>

#include "load/exclusions.h"
#include "load/state_reader.h"
#include "module_tree.h"
#include "tensorferry/torch/checkpoint.h"

namespace ferry::detail {

/// A state dict, either still in its file or already in memory.
struct StateSource {
  Document document;  ///< Its root is the state dict.
  StateOrigin origin;
  std::vector<Device> saved_devices{};
  std::unordered_map<NodeId, at::Tensor> in_memory{};  ///< These tensors are copied instead of being read.
};

/// Returns true if the options send the module's tensors to other devices.
[[nodiscard]] inline bool moves_tensors(const LoadOptions& options) {
  return !options.map.empty() || !options.place.empty();
}

class ModuleFill {
 public:
  /// Checks keys, shapes, fingerprints, devices and checksums, and allocates memory for the tensors that
  /// change devices. It changes nothing in the module. `source` must outlive it.
  ModuleFill(const NamedTensors& targets, StateSource& source, const LoadOptions& options);

  void apply() const;

  /// Returns the tensors that get a value.
  [[nodiscard]] std::vector<at::Tensor> targets() const;
  [[nodiscard]] const KeyReport& report() const { return report_; }

 private:
  struct Assignment {
    std::size_t slot;
    std::string key;
    at::Tensor target;
    at::Tensor value{};     ///< It is undefined if the value is streamed.
    at::Tensor new_data{};  ///< It is defined if the target changes devices, and then replaces its data.
  };

  ModuleFill(const NamedTensors& targets, const LeftOut& left_out, StateSource& source,
             const LoadOptions& options);

  void find_values(StateSource& source);
  void allocate_on_new_devices();

  StateReader reader_;
  std::vector<Assignment> assignments_;
  KeyReport report_;
};

}  // namespace ferry::detail

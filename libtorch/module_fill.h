// Fills a module's tensors from a loaded checkpoint.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "tensorferry/torch/checkpoint.h"

namespace ferry::detail {

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

class ModuleFill {
 public:
  /// Checks keys and shapes, and changes nothing. `root` is the path of the state dict in `checkpoint`.
  ModuleFill(const NamedTensors& targets, const Value& checkpoint, const std::optional<std::string>& root,
             const LoadOptions& options, const std::string& file);

  /// With `to_their_devices`, each tensor goes to the device that its value was loaded onto.
  void apply(bool to_their_devices) const;

  /// The tensors that get a value.
  [[nodiscard]] std::vector<at::Tensor> targets() const;
  [[nodiscard]] const KeyReport& report() const { return report_; }

 private:
  std::vector<std::pair<at::Tensor, at::Tensor>> copies_;  ///< Target and value.
  KeyReport report_;
};

/// A pickled or scripted module has its tensors in a tree of objects. This gives them their dotted keys.
[[nodiscard]] Value flattened_module(const Value& module, bool scripted);

}  // namespace ferry::detail

#pragma once

#include <c10/core/Device.h>

#include <concepts>
#include <filesystem>
#include <initializer_list>
#include <optional>
#include <string>
#include <utility>
#include <vector>

#include "tensorferry/device.h"
#include "tensorferry/torch/fwd.h"
#include "tensorferry/torch/value.h"

namespace ferry {

/// Says which device each storage goes to. It converts from one device, such as `"cuda:0"` or `torch::kCPU`,
/// from pairs such as `{{"cuda:3", "cuda:0"}}`, from `"auto"`, and from a function.
class MapLocation {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  /// Leaves every storage on its saved device.
  MapLocation() = default;
  /// Sends every storage to `device`.
  MapLocation(c10::Device device) : MapLocation(device.str()) {}
  /// Sends every storage to a device of this type, such as `torch::kCPU`.
  MapLocation(c10::DeviceType type) : MapLocation(c10::Device(type)) {}
  /// Takes the name of a device, or "auto". With "auto", devices that this host has are kept, and others are
  /// mapped onto its accelerators or the CPU.
  MapLocation(std::string device) : device_(std::move(device)) {}
  /// Takes the name of a device, or "auto", as a string literal.
  MapLocation(const char* device) : MapLocation(std::string(device)) {}
  /// Takes pairs of a saved device and its new device. A storage moves only once. A saved device with no
  /// index, such as "cuda", matches every index.
  MapLocation(std::initializer_list<std::pair<std::string, std::string>> pairs) : pairs_(pairs) {}
  /// Takes pairs of a saved device and its new device as a vector.
  MapLocation(std::vector<std::pair<std::string, std::string>> pairs) : pairs_(std::move(pairs)) {}
  /// Calls `function` once per storage with its saved device, which may be unknown to this LibTorch. It
  /// returns a c10::Device, or an empty optional to keep the saved device.
  template <std::invocable<const Device&> Function>
  MapLocation(Function function)
      : function_([function = std::move(function)](const Device& saved) mutable -> std::optional<Device> {
          const std::optional<c10::Device> answer = function(saved);
          return answer ? std::optional(Device::from_tag(answer->str())) : std::nullopt;
        }) {}
  // NOLINTEND(google-explicit-constructor)

  /// Returns true if it has no device, pairs or function, and so moves nothing.
  [[nodiscard]] bool empty() const { return !device_ && pairs_.empty() && !function_; }

  /// Returns the DeviceMap that this means for a checkpoint that was saved on the devices in `present`.
  [[nodiscard]] DeviceMap resolve(const std::vector<Device>& present) const;

 private:
  std::optional<std::string> device_;
  std::vector<std::pair<std::string, std::string>> pairs_;
  DeviceMap::Function function_;
};

/// Controls load(), load_into() and resume(). Selectors and paths are those of the file, as `ferry ls` prints
/// them.
struct LoadOptions {
  MapLocation map{};  ///< This says which device each storage goes to.
  /// Each pair holds a selector and the device for what it selects. These rules take precedence over `map`.
  std::vector<std::pair<std::string, std::string>> place{};
  std::vector<std::string> keep{};  ///< If this is not empty, only what these selectors select is loaded.
  std::vector<std::string> drop{};  ///< What these selectors select is not loaded.
  /// This is the path of the value to return. When loading into a module it is the path of the state dict,
  /// which is by default "state_dict" if the file has one.
  std::optional<std::string> root{};

  /// When loading into a module, these selectors choose keys of the module that are neither needed nor
  /// loaded.
  std::vector<std::string> exclude{};
  /// If false, loading into a module allows missing and unexpected keys, but still no wrong shapes.
  bool strict = true;
  /// This is the path of the optimizer's state, for resume(). The default is "optimizer_states/0", or else
  /// "optimizer".
  std::optional<std::string> optimizer_root{};
};

/// Lists the keys that did not match in a load_into() with LoadOptions::strict set to false.
struct KeyReport {
  std::vector<std::string> missing_keys;     ///< These keys of the module got no value.
  std::vector<std::string> unexpected_keys;  ///< These keys of the file are not in the module.
};

/// Controls save(). `optimizer`, `values` and `exclude` apply only to saving a module.
struct CheckpointOptions {
  /// The state of this optimizer is saved as "optimizer_states/0". It has to be an SGD, Adam, AdamW or
  /// RMSprop.
  const torch::optim::Optimizer* optimizer = nullptr;
  /// Each pair holds the key and the value of a further entry of the checkpoint, such as the step.
  std::vector<std::pair<std::string, Value>> values{};
  std::vector<std::string> exclude{};  ///< These selectors choose keys of the module to leave out.

  std::vector<std::string> drop{};  ///< These selectors choose paths of the checkpoint to leave out.
  MapLocation map{};                ///< This changes the devices that the file records. No tensor moves.
  bool durable = true;              ///< If true, saving waits until the file would survive a power cut.
};

/// Lets a module take part in saving and loading. Derive any module in the tree from this class as well, and
/// override its hooks. Each hook receives the whole checkpoint, which it may edit in place, and the prefix
/// that the module's own keys start with, such as "" or "decoder.".
class CheckpointHooks {
 public:
  /// The destructor is virtual, because this is a base class.
  virtual ~CheckpointHooks() = default;

  /// This is called when the checkpoint is complete, before it is written. Its tensors share memory with the
  /// module's, so replace them instead of writing to them.
  virtual void on_save_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
  /// This is called when the checkpoint has been read, before its keys and shapes are checked.
  virtual void on_load_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
};

/// Loads a checkpoint of any supported format, and verifies its checksums. Nothing that the file names is
/// run.
[[nodiscard]] Value load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Reads the file straight into a module's tensors, with no second copy of the weights. Keys, shapes,
/// checksums and the fingerprints of frozen weights are checked before anything changes. The tensors keep
/// their identity, ties and dtypes. They keep their devices too, unless `map` or `place` is given. If any
/// module has CheckpointHooks, the whole checkpoint is first loaded into memory for them.
KeyReport load_into(torch::nn::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});

/// Reads the file straight into a TorchScript module's tensors. From a TorchScript file it also loads packed
/// weights, the scales of quantized layers and tensors in plain attributes. Frozen and traced constants are
/// part of the module's code and cannot be loaded, so one that the file does not also have counts as a
/// missing key.
KeyReport load_into(torch::jit::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});

/// Fills a module as load_into() does, and restores the optimizer's state and settings. It loads the whole
/// checkpoint into memory and returns it, so that the caller can read its other values.
Value resume(torch::nn::Module& module, torch::optim::Optimizer& optimizer, const std::filesystem::path& path,
             const LoadOptions& options = {});

/// Saves a value atomically, as a file that the default `torch.load` opens. A name that ends in
/// `.safetensors` gives safetensors.
void save(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options = {});

/// Saves a module atomically, in Lightning's layout: a dict with "state_dict", "optimizer_states" and the
/// entries of CheckpointOptions::values.
void save(torch::nn::Module& module, const std::filesystem::path& path,
          const CheckpointOptions& options = {});

/// Returns a module's parameters and buffers under the keys that Python's `state_dict()` would give them.
/// They share memory with the module.
[[nodiscard]] Value state_dict(const torch::nn::Module& module);

}  // namespace ferry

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

/// Says where storages go. It is one of `"cuda:0"`, `torch::kCPU`, `{{"cuda:3", "cuda:0"}}`, `"auto"`, or a
/// function.
class MapLocation {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  MapLocation() = default;
  MapLocation(c10::Device device) : MapLocation(device.str()) {}
  MapLocation(c10::DeviceType type) : MapLocation(c10::Device(type)) {}
  /// Takes a device or "auto". With "auto", devices that this host has are kept, and others are mapped onto
  /// its accelerators or the CPU.
  MapLocation(std::string device) : device_(std::move(device)) {}
  MapLocation(const char* device) : MapLocation(std::string(device)) {}
  /// Takes pairs of FROM and TO, which are not chained. A FROM with no index matches every index.
  MapLocation(std::initializer_list<std::pair<std::string, std::string>> pairs) : pairs_(pairs) {}
  MapLocation(std::vector<std::pair<std::string, std::string>> pairs) : pairs_(std::move(pairs)) {}
  /// The function is called once per storage with its saved device, which this LibTorch need not know. It
  /// returns a c10::Device, or an empty optional to keep the saved device.
  template <std::invocable<const Device&> Function>
  MapLocation(Function function)
      : function_([function = std::move(function)](const Device& saved) mutable -> std::optional<Device> {
          const std::optional<c10::Device> answer = function(saved);
          return answer ? std::optional(Device::from_tag(answer->str())) : std::nullopt;
        }) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool empty() const { return !device_ && pairs_.empty() && !function_; }

  /// Returns the map for a checkpoint whose devices are `present`.
  [[nodiscard]] DeviceMap resolve(const std::vector<Device>& present) const;

 private:
  std::optional<std::string> device_;
  std::vector<std::pair<std::string, std::string>> pairs_;
  DeviceMap::Function function_;
};

/// Selectors and paths are those of the file, as `ferry ls` prints them.
struct LoadOptions {
  MapLocation map{};
  /// Each pair is a selector and the device for what it selects. This overrides `map`.
  std::vector<std::pair<std::string, std::string>> place{};
  std::vector<std::string> keep{};
  std::vector<std::string> drop{};
  /// The path of the value to return. For a module it is the path of the state dict, which is by default
  /// "state_dict" if the file has one.
  std::optional<std::string> root{};

  // The remaining options are for loading into a module.
  std::vector<std::string> exclude{};  ///< Selectors of the module's keys that are neither needed nor loaded.
  bool strict = true;                  ///< False allows missing and unexpected keys, but no wrong shapes.
  /// The path of the optimizer's state, for resume(). The default is "optimizer_states/0", or else
  /// "optimizer".
  std::optional<std::string> optimizer_root{};
};

/// The missing and unexpected keys that `strict = false` allowed.
struct KeyReport {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

struct CheckpointOptions {
  // The first three options are for saving a module.

  /// An SGD, Adam, AdamW or RMSprop, whose state is saved as "optimizer_states/0".
  const torch::optim::Optimizer* optimizer = nullptr;
  /// Further entries of the checkpoint.
  std::vector<std::pair<std::string, Value>> values{};
  std::vector<std::string> exclude{};  ///< Selectors of the module's keys to leave out.

  std::vector<std::string> drop{};  ///< Selectors of the checkpoint's paths to leave out.
  MapLocation map{};                ///< This changes the devices that the file records. No tensor moves.
  bool durable = true;              ///< If true, saving waits until the file would survive a power cut.
};

/// Any module in the tree can take part in saving and loading by deriving from this as well. Both hooks edit
/// the whole checkpoint in place. The module's own keys start with `prefix`, such as "" or "decoder.".
class CheckpointHooks {
 public:
  virtual ~CheckpointHooks() = default;

  /// This is called when the checkpoint is complete. Its tensors share memory with the module's, so replace
  /// them instead of writing to them.
  virtual void on_save_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
  /// This is called before keys and shapes are checked.
  virtual void on_load_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
};

/// Reads any supported format, verifying checksums. Nothing that the file names is run.
[[nodiscard]] Value load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Streams the file into a module's tensors. Keys, shapes, checksums and the fingerprints of frozen weights
/// are checked before anything changes. The tensors keep their identity, ties and dtypes. They keep their
/// devices too, unless `map` or `place` is given. If any module has CheckpointHooks, the whole checkpoint is
/// first loaded into memory for them.
KeyReport load_into(torch::nn::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});

/// Fills a TorchScript module in the same way. From a TorchScript file it also loads packed weights, the
/// scales of quantized layers and tensors in plain attributes. Frozen and traced constants are part of the
/// code, so one that the file does not have too counts as a missing key.
KeyReport load_into(torch::jit::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});

/// Fills a module as load_into() does, and restores the optimizer's state and settings. It loads the whole
/// checkpoint into memory and returns it, so that the caller can read its other values.
Value resume(torch::nn::Module& module, torch::optim::Optimizer& optimizer, const std::filesystem::path& path,
             const LoadOptions& options = {});

/// Writes a file that the default `torch.load` opens, atomically. A `.safetensors` name gives safetensors.
void save(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options = {});

/// Saves `{"state_dict": ..., "optimizer_states": [...], values...}`, as Lightning lays it out.
void save(torch::nn::Module& module, const std::filesystem::path& path,
          const CheckpointOptions& options = {});

/// Returns a module's parameters and buffers under Python's keys. They share memory with the module.
[[nodiscard]] Value state_dict(const torch::nn::Module& module);

}  // namespace ferry

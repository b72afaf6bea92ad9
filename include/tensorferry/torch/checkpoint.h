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

/// Where storages go: `"cuda:0"`, `torch::kCPU`, `{{"cuda:3", "cuda:0"}}`, `"auto"`, or a function.
class MapLocation {
 public:
  // NOLINTBEGIN(google-explicit-constructor)
  MapLocation() = default;
  MapLocation(c10::Device device) : MapLocation(device.str()) {}
  MapLocation(c10::DeviceType type) : MapLocation(c10::Device(type)) {}
  /// A device, or "auto": devices that this host has stay, and others fold onto its accelerators or the CPU.
  MapLocation(std::string device) : device_(std::move(device)) {}
  MapLocation(const char* device) : MapLocation(std::string(device)) {}
  /// One hop from FROM to TO. A FROM with no index matches every index.
  MapLocation(std::initializer_list<std::pair<std::string, std::string>> pairs) : pairs_(pairs) {}
  MapLocation(std::vector<std::pair<std::string, std::string>> pairs) : pairs_(std::move(pairs)) {}
  /// Asked once per storage, with its saved device, which this LibTorch need not know. It returns a
  /// c10::Device, or an empty optional to leave it.
  template <std::invocable<const Device&> Function>
  MapLocation(Function function)
      : function_([function = std::move(function)](const Device& saved) mutable -> std::optional<Device> {
          const std::optional<c10::Device> answer = function(saved);
          return answer ? std::optional(Device::from_tag(answer->str())) : std::nullopt;
        }) {}
  // NOLINTEND(google-explicit-constructor)

  [[nodiscard]] bool empty() const { return !device_ && pairs_.empty() && !function_; }

  /// The map for a checkpoint whose devices are `present`.
  [[nodiscard]] DeviceMap resolve(const std::vector<Device>& present) const;

 private:
  std::optional<std::string> device_;
  std::vector<std::pair<std::string, std::string>> pairs_;
  DeviceMap::Function function_;
};

/// Selectors and paths are those of the file, as `ferry ls` prints them.
struct LoadOptions {
  MapLocation map{};
  std::vector<std::pair<std::string, std::string>> place{};  ///< Selector to device. Wins over `map`.
  std::vector<std::string> keep{};
  std::vector<std::string> drop{};
  /// What to return, or for a module its state dict. That is by default "state_dict" if the file has one.
  std::optional<std::string> root{};

  // For loading into a module.
  std::vector<std::string> exclude{};  ///< Selectors of the module's keys that are neither needed nor loaded.
  bool strict = true;                  ///< False allows missing and unexpected keys, but no wrong shapes.
  /// For resume(): the optimizer's state. By default "optimizer_states/0", or else "optimizer".
  std::optional<std::string> optimizer_root{};
};

/// What `strict = false` let pass.
struct KeyReport {
  std::vector<std::string> missing_keys;
  std::vector<std::string> unexpected_keys;
};

struct CheckpointOptions {
  /// When saving a module: SGD, Adam, AdamW or RMSprop, saved as "optimizer_states/0".
  const torch::optim::Optimizer* optimizer = nullptr;
  /// When saving a module: further entries of the checkpoint.
  std::vector<std::pair<std::string, Value>> values{};
  std::vector<std::string> exclude{};  ///< When saving a module: selectors of its keys to leave out.

  std::vector<std::string> drop{};  ///< Selectors of the checkpoint's paths to leave out.
  MapLocation map{};                ///< Changes the devices that the file records. No tensor moves.
  bool durable = true;              ///< Wait until the file would survive a power cut.
};

/// A second base for any module in the tree that takes part in saving and loading. Both hooks edit the whole
/// checkpoint in place. `prefix` is what the module's own keys start with: "" or, say, "decoder.".
class CheckpointHooks {
 public:
  virtual ~CheckpointHooks() = default;

  /// Called when the checkpoint is complete. Its tensors are the live ones: replace them, do not write to
  /// them.
  virtual void on_save_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
  /// Called before keys and shapes are checked.
  virtual void on_load_checkpoint(Value& /*checkpoint*/, const std::string& /*prefix*/) {}
};

/// Reads any supported format, verifying checksums. Nothing that the file names is run.
[[nodiscard]] Value load(const std::filesystem::path& path, const LoadOptions& options = {});

/// Fills a module. All wrong keys and shapes are reported together, before anything changes. Its tensors
/// keep their identity, ties and dtypes. They keep their devices too, unless `map` or `place` is given.
KeyReport load_into(torch::nn::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});
KeyReport load_into(torch::jit::Module& module, const std::filesystem::path& path,
                    const LoadOptions& options = {});

/// As load_into(), and restores the optimizer's state and settings. Returns the checkpoint, for its other
/// values.
Value resume(torch::nn::Module& module, torch::optim::Optimizer& optimizer, const std::filesystem::path& path,
             const LoadOptions& options = {});

/// Writes a file that the default `torch.load` opens, atomically. A `.safetensors` name gives safetensors.
void save(const Value& value, const std::filesystem::path& path, const CheckpointOptions& options = {});

/// Saves `{"state_dict": ..., "optimizer_states": [...], values...}`, as Lightning lays it out.
void save(torch::nn::Module& module, const std::filesystem::path& path,
          const CheckpointOptions& options = {});

/// A module's parameters and buffers under Python's keys. They share memory with the module.
[[nodiscard]] Value state_dict(const torch::nn::Module& module);

}  // namespace ferry

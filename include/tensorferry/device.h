#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry {

/// Names a device as PyTorch does: `cpu`, `cuda`, `cuda:3`, `mps:0`.
class Device {
 public:
  /// Makes the CPU device.
  Device() = default;

  /// Parses a name that a person typed, in upper or lower case. If neither PyTorch nor a well-known backend
  /// defines that type of device, it throws ErrorKind::argument and suggests a spelling.
  explicit Device(std::string_view text);

  /// Makes a device from its name as a file records it or PyTorch gives it. Any backend may define a type of
  /// device, so no name is refused.
  [[nodiscard]] static Device from_tag(std::string_view tag);

  /// Returns the whole name, such as "cuda:3".
  [[nodiscard]] const std::string& str() const { return tag_; }
  /// Returns the name without its index, such as "cuda".
  [[nodiscard]] std::string_view type() const;
  /// Returns the number after the colon, or nullopt if there is none.
  [[nodiscard]] std::optional<int> index() const;
  /// Returns true if the type is `cpu`.
  [[nodiscard]] bool is_cpu() const { return type() == "cpu"; }
  /// Returns true for the `meta` device, whose tensors have no data.
  [[nodiscard]] bool is_meta() const { return type() == "meta"; }
  /// Returns true for every type but `cpu` and `meta`.
  [[nodiscard]] bool is_accelerator() const { return !is_cpu() && !is_meta(); }

  /// Compares the whole names, so `cuda` differs from `cuda:0`.
  bool operator==(const Device&) const = default;

  /// Orders devices by type, and then by index as a number.
  std::strong_ordering operator<=>(const Device& other) const;

 private:
  std::string tag_ = "cpu";
};

/// Says where each storage goes, given the device that it was saved on.
class DeviceMap {
 public:
  /// Lists moves, each from a saved device to a new one.
  using Pairs = std::vector<std::pair<Device, Device>>;
  /// Chooses the new device for a storage, or returns nullopt to keep the saved one.
  using Function = std::function<std::optional<Device>(const Device& saved)>;

  /// Leaves every storage on its saved device.
  DeviceMap() = default;

  /// Sends every storage to `device`.
  DeviceMap(Device device);  // NOLINT(google-explicit-constructor)

  /// Moves the storages on each pair's first device to its second, and leaves all other storages. A storage
  /// moves only once, even if its new device is the first of another pair. A first device with no index, such
  /// as `cuda`, matches every index that no other pair names. Throws ErrorKind::argument if one device is
  /// given two targets.
  DeviceMap(Pairs pairs);  // NOLINT(google-explicit-constructor)

  /// Calls `function` once per storage. If it returns nullopt, the storage stays on its saved device.
  explicit DeviceMap(Function function);

  /// Returns the device for a storage that was saved on `saved`.
  [[nodiscard]] Device operator()(const Device& saved) const;

  /// Returns the pairs that the map was made from. They are empty for any other kind of map.
  [[nodiscard]] const Pairs& pairs() const { return pairs_; }
  /// Returns true if the map was made from a function.
  [[nodiscard]] bool is_function() const { return static_cast<bool>(function_); }
  /// Returns true if the map has no device, pairs or function, and so moves nothing.
  [[nodiscard]] bool is_identity() const { return !all_ && pairs_.empty() && !function_; }

 private:
  std::optional<Device> all_;
  Pairs pairs_;
  Function function_;
};

}  // namespace ferry

#pragma once

#include <compare>
#include <functional>
#include <optional>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

namespace ferry {

/// A device as PyTorch spells it: `cpu`, `cuda`, `cuda:3`, `mps:0`.
class Device {
 public:
  /// The CPU.
  Device() = default;

  /// Reads what a person typed, in either case. Throws ErrorKind::argument, with the likely spelling,
  /// unless the type is one that PyTorch or a well-known backend defines.
  explicit Device(std::string_view text);

  /// Takes a tag as it stands in a file or comes from PyTorch. Any backend may define one, so none is
  /// refused.
  [[nodiscard]] static Device from_tag(std::string_view tag);

  [[nodiscard]] const std::string& str() const { return tag_; }
  [[nodiscard]] std::string_view type() const;
  [[nodiscard]] std::optional<int> index() const;
  [[nodiscard]] bool is_cpu() const { return type() == "cpu"; }
  [[nodiscard]] bool is_meta() const { return type() == "meta"; }
  [[nodiscard]] bool is_accelerator() const { return !is_cpu() && !is_meta(); }

  bool operator==(const Device&) const = default;

  /// By type, then by index as a number.
  std::strong_ordering operator<=>(const Device& other) const;

 private:
  std::string tag_ = "cpu";
};

/// Says where each storage goes, given the device that it was saved on.
class DeviceMap {
 public:
  using Pairs = std::vector<std::pair<Device, Device>>;
  using Function = std::function<std::optional<Device>(const Device& saved)>;

  /// Leaves every storage on its saved device.
  DeviceMap() = default;

  /// Sends every storage to `device`.
  DeviceMap(Device device);  // NOLINT(google-explicit-constructor)

  /// One hop from FROM to TO. A FROM with no index matches every index, an exact FROM wins, and the rest
  /// stay. Throws ErrorKind::argument if one FROM is given two targets.
  DeviceMap(Pairs pairs);  // NOLINT(google-explicit-constructor)

  /// Asked once per storage. No answer leaves the saved device.
  explicit DeviceMap(Function function);

  /// Where a storage that was saved on `saved` goes.
  [[nodiscard]] Device operator()(const Device& saved) const;

  /// The pairs of a map that was made from pairs, otherwise none.
  [[nodiscard]] const Pairs& pairs() const { return pairs_; }
  [[nodiscard]] bool is_function() const { return static_cast<bool>(function_); }
  /// True if the map was given nothing, and so moves nothing.
  [[nodiscard]] bool is_identity() const { return !all_ && pairs_.empty() && !function_; }

 private:
  std::optional<Device> all_;
  Pairs pairs_;
  Function function_;
};

}  // namespace ferry

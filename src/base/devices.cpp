#include "base/devices.h"

#include <algorithm>
#include <array>
#include <charconv>

#include "base/fail.h"

namespace ferry {
namespace detail {
namespace {

// PyTorch's own types come first, so that they win as suggestions. The well-known PrivateUse1 backends
// follow.
constexpr auto kKnownTypes =
    std::to_array<std::string_view>({"cuda", "cpu", "mps", "xpu", "meta", "hpu", "xla", "mtia", "maia", "ipu",
                                     "privateuseone", "npu", "mlu", "musa", "sim"});

/// PyTorch keeps a device index in an int8.
constexpr int kLargestIndex = 127;

std::optional<int> parse_index(std::string_view digits) {
  int index = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), index);
  const bool canonical = error == std::errc() && index >= 0 && std::to_string(index) == digits;
  return canonical ? std::optional(index) : std::nullopt;
}

bool is_well_formed(const Device& device, std::span<const std::string_view> types) {
  if (std::ranges::find(types, device.type()) == types.end()) return false;
  return device.type() == device.str() || device.index().value_or(kLargestIndex + 1) <= kLargestIndex;
}

/// Guesses which device was meant by a mistake such as "gpu0", "cuda_1", "cdua" or "3".
std::optional<std::string> suggest_device(std::string_view typed, std::span<const std::string_view> types) {
  if (typed.find('=') != std::string_view::npos) return std::nullopt;  // It is a pair, and no one device.
  const std::string_view letters = typed.substr(0, typed.find_first_not_of("abcdefghijklmnopqrstuvwxyz"));
  const std::string_view digits = typed.substr(typed.find_last_not_of("0123456789") + 1);
  const bool means_cuda =
      letters == "gpu" || letters == "rocm" || letters == "hip" || (digits == typed && !typed.empty());
  const std::optional<std::string_view> type = means_cuda ? "cuda" : closest(letters, types);
  if (!type) return std::nullopt;
  if (digits.empty() || type == "cpu") return std::string(*type);
  const std::string_view trimmed = digits.substr(std::min(digits.find_first_not_of('0'), digits.size() - 1));
  const int index = parse_index(trimmed).value_or(kLargestIndex + 1);
  return index <= kLargestIndex ? std::optional(text("{}:{}", *type, index)) : std::nullopt;
}

}  // namespace

std::optional<Device> known_device(std::string_view text) {
  if (text.size() > 20) return std::nullopt;
  Device device = Device::from_tag(text);
  return is_well_formed(device, kKnownTypes) ? std::optional(std::move(device)) : std::nullopt;
}

Device parse_device(std::string_view typed, std::span<const Device> present) {
  if (Device exact = Device::from_tag(typed); std::ranges::find(present, exact) != present.end())
    return exact;
  std::vector<std::string_view> types(kKnownTypes.begin(), kKnownTypes.end());
  for (const Device& device : present) types.push_back(device.type());

  const std::string lower = lowercase(typed);
  Device device = Device::from_tag(lower);
  // PyTorch takes "cpu:0" as a device, but cannot load a storage with that tag.
  if (is_well_formed(device, types))
    return device.is_accelerator() ? device : Device::from_tag(device.type());
  const std::optional<std::string> likely = suggest_device(lower, types);
  fail(ErrorKind::argument, text("'{}' is not a device.", escaped(typed)),
       likely ? text("Did you mean {}?", escaped(*likely))
              : text("Write a type and perhaps an index up to {}, such as cpu, cuda, cuda:0 or mps.",
                     kLargestIndex));
}

bool matches(const Device& pattern, const Device& device) {
  return pattern == device || pattern.str() == device.type();
}

}  // namespace detail

Device::Device(std::string_view text) : Device(detail::parse_device(text, {})) {}

Device Device::from_tag(std::string_view tag) {
  Device device;
  device.tag_ = tag;
  return device;
}

std::string_view Device::type() const { return std::string_view(tag_).substr(0, tag_.find(':')); }

std::optional<int> Device::index() const {
  const std::size_t colon = tag_.find(':');
  if (colon == std::string::npos) return std::nullopt;
  return detail::parse_index(std::string_view(tag_).substr(colon + 1));
}

std::strong_ordering Device::operator<=>(const Device& other) const {
  if (const int order = type().compare(other.type()); order != 0) return order <=> 0;
  if (const auto order = index().value_or(-1) <=> other.index().value_or(-1); std::is_neq(order))
    return order;
  return tag_.compare(other.tag_) <=> 0;
}

DeviceMap::DeviceMap(Device device) : all_(std::move(device)) {}

DeviceMap::DeviceMap(Pairs pairs) : pairs_(std::move(pairs)) {
  for (const auto& [from, to] : pairs_) {
    const Device first = (*this)(from);
    if (first == to) continue;
    detail::fail(ErrorKind::argument,
                 detail::text("{} is mapped to both {} and {}.", detail::escaped(from.str()),
                              detail::escaped(first.str()), detail::escaped(to.str())),
                 "Give each device one target. To split a device's tensors, place them by path.");
  }
}

DeviceMap::DeviceMap(Function function) : function_(std::move(function)) {}

Device DeviceMap::operator()(const Device& saved) const {
  if (all_) return *all_;
  if (function_) return function_(saved).value_or(saved);
  const Device* by_type = nullptr;
  for (const auto& [from, to] : pairs_) {
    if (from == saved) return to;
    if (by_type == nullptr && detail::matches(from, saved)) by_type = &to;
  }
  return by_type != nullptr ? *by_type : saved;
}

}  // namespace ferry

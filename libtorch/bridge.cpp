#include "bridge.h"

#include <ATen/ops/empty.h>
#include <c10/core/impl/DeviceGuardImplInterface.h>

#include <map>

#include "base/devices.h"
#include "base/dtype_table.h"
#include "base/fail.h"
#include "tensorferry/torch/checkpoint.h"

namespace ferry {
namespace detail {
namespace {

/// The dtypes are matched by name, since they differ between versions of LibTorch.
const std::map<DType, c10::ScalarType>& scalar_types() {
  static const auto table = [] {
    std::map<DType, c10::ScalarType> types;
    for (int number = 0; number < static_cast<int>(c10::ScalarType::Undefined); ++number) {
      const auto type = static_cast<c10::ScalarType>(number);
      if (const auto dtype = find_dtype(&DTypeFacts::name, c10::getDtypeNames(type).first))
        types.emplace(*dtype, type);
    }
    return types;
  }();
  return table;
}

}  // namespace

c10::ScalarType to_torch(DType dtype) {
  const auto found = scalar_types().find(dtype);
  if (found != scalar_types().end()) return found->second;
  fail(ErrorKind::unsupported, c10::str("this LibTorch has no dtype ", to_string(dtype), "."),
       "Update it, or drop those tensors.");
}

std::optional<DType> known_dtype(c10::ScalarType dtype) {
  for (const auto& [ours, theirs] : scalar_types()) {
    if (theirs == dtype) return ours;
  }
  return std::nullopt;
}

DType from_torch(c10::ScalarType dtype) {
  if (const std::optional<DType> known = known_dtype(dtype)) return *known;
  fail(ErrorKind::unsupported, c10::str("the dtype ", dtype, " is unknown to tensorferry."),
       "Update tensorferry.");
}

HostDevices host_devices() {
  using Type = c10::DeviceType;
  HostDevices host;
  for (const Type type : {Type::PrivateUse1, Type::CUDA, Type::XPU, Type::MPS, Type::HPU, Type::MTIA}) {
    const int count =
        c10::impl::hasDeviceGuardImpl(type) ? c10::impl::getDeviceGuardImpl(type)->deviceCount() : 0;
    for (int index = 0; index < count; ++index)
      host.accelerators.push_back(from_torch(c10::Device(type, static_cast<c10::DeviceIndex>(index))));
  }
  return host;
}

Device typed_device(const std::string& typed, std::vector<Device> present) {
  present.push_back(Device::from_tag(c10::get_privateuse1_backend()));
  return parse_device(typed, present);
}

at::Tensor as_bytes(const c10::Storage& storage) {
  return at::empty({0}, at::TensorOptions(at::kByte).device(storage.device())).set_(storage);
}

void warn(const std::vector<std::string>& warnings) {
  for (const std::string& warning : warnings) TORCH_WARN(warning);
}

}  // namespace detail

DeviceMap MapLocation::resolve(const std::vector<Device>& present) const {
  if (function_) return DeviceMap(function_);
  if (device_ && device_ != "auto") return detail::typed_device(*device_, present);
  DeviceMap::Pairs pairs;
  for (const auto& [from, to] : pairs_)
    pairs.emplace_back(detail::typed_device(from, present), detail::typed_device(to, present));
  for (const Device& saved : present) {
    if (device_ && saved.is_accelerator()) pairs.emplace_back(saved, detail::host_devices().fold(saved));
  }
  return pairs;
}

}  // namespace ferry

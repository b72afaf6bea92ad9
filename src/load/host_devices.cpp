#include "load/host_devices.h"

#include <algorithm>
#include <string>

#include "base/devices.h"
#include "base/fail.h"

namespace ferry::detail {
namespace {

std::string device_list(std::span<const Device> devices) {
  std::vector<std::string> names;
  for (const Device& device : devices) names.push_back(escaped(device.str()));
  return listed(names, 16);
}

/// Returns the source text of an explicit device map that does what `auto` would do.
std::string suggested_map(const HostDevices& host, std::span<const Device> saved, ApiLanguage language) {
  std::string pairs;
  for (const Device& device : saved) {
    if (host.has(device)) continue;
    const std::string from = escaped(device.str());
    const Device to = host.fold(device);
    pairs += pairs.empty() ? "" : ", ";
    pairs += language == ApiLanguage::cpp ? text(R"({{"{}", "{}"}})", from, to.str())
                                          : text(R"("{}": "{}")", from, to.str());
  }
  if (host.accelerators.empty()) return R"("cpu")";
  return pairs.empty() ? text(R"("{}")", host.accelerators.front().str()) : text("{{{}}}", pairs);
}

}  // namespace

bool HostDevices::has(const Device& device) const {
  return !device.is_accelerator() ||
         std::ranges::any_of(accelerators, [&](const Device& own) { return matches(device, own); });
}

Device HostDevices::fold(const Device& saved) const {
  if (saved.is_accelerator() && rank_device) return *rank_device;
  if (has(saved)) return saved;
  if (accelerators.empty()) return {};
  const auto same_type = std::ranges::find(accelerators, saved.type(), &Device::type);
  const auto first = same_type != accelerators.end() ? same_type : accelerators.begin();
  return first[saved.index().value_or(0) % std::ranges::count(accelerators, first->type(), &Device::type)];
}

void require_devices(const HostDevices& host, std::span<const Device> wanted, std::span<const Device> saved,
                     std::string_view file, ApiLanguage language) {
  std::vector<Device> missing(wanted.begin(), wanted.end());
  std::erase_if(missing, [&](const Device& device) { return host.has(device); });
  if (missing.empty()) return;
  std::vector<Device> available{Device()};
  available.insert(available.end(), host.accelerators.begin(), host.accelerators.end());
  fail(
      ErrorKind::device,
      text("{} would load onto {}, which this host does not have.\n  It was saved on {}. This host has {}{}.",
           file, device_list(missing), device_list(saved), host.accelerators.empty() ? "only " : "",
           device_list(available)),
      text("Pass {0}{1}, or {0}\"auto\" to suit any host.",
           language == ApiLanguage::cpp ? ".map = " : "map_location=", suggested_map(host, saved, language)));
}

}  // namespace ferry::detail

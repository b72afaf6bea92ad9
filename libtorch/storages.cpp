#include "storages.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <map>

#include "bridge.h"
#include "graph/values.h"
#include "io/transfer/staged_reader.h"
#include "load/host_storages.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

constexpr std::int64_t kWindowBytes = 16 << 20;

void read_to_host(const Document& document, const std::vector<StorageId>& ids,
                  std::vector<c10::Storage>& storages) {
  HostStorages host(document, ids, {});
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const HostBytes bytes = host.take(i);
    // With an allocator, it can be resized like any other.
    storages[ids[i]] = c10::Storage(c10::Storage::use_byte_size_t(), document.storages[ids[i]].blob.size(),
                                    c10::DataPtr(bytes.data, bytes.context, bytes.release, c10::kCPU),
                                    c10::GetCPUAllocator(), true);
  }
}

void read_to_device(const Document& document, const std::vector<StorageId>& ids, c10::Device device,
                    std::vector<c10::Storage>& storages) {
  std::vector<at::Tensor> targets;
  for (const StorageId id : ids) {
    const auto size = static_cast<std::int64_t>(document.storages[id].blob.size());
    storages[id] =
        targets.emplace_back(at::empty({size}, at::TensorOptions(at::kByte).device(device))).storage();
  }
  if (device.is_meta()) return;
  StagedReader windows(blobs_of(document, ids), true);
  const at::Tensor buffer = staging_buffer(kWindowBytes, device);
  const std::span window(static_cast<std::byte*>(buffer.data_ptr()), buffer.nbytes());
  for (auto slices = windows.fill(window); !slices.empty(); slices = windows.fill(window)) {
    for (const StagedReader::Slice& slice : slices) {
      const auto size = static_cast<std::int64_t>(slice.size);
      targets[slice.blob]
          .narrow(0, static_cast<std::int64_t>(slice.offset), size)
          .copy_(buffer.narrow(0, static_cast<std::int64_t>(slice.at), size));
    }
  }
  if (const auto& damage = windows.damage()) fail_damaged_storage(document, ids[damage->blob], damage->cause);
}

}  // namespace

std::vector<c10::Storage> read_torch_storages(const Document& document, const std::vector<Device>& saved) {
  std::map<Device, std::vector<StorageId>> groups;
  for (const StorageId id : used_storages(document)) groups[document.storages[id].device].push_back(id);
  std::vector<Device> accelerators;
  for (const auto& [device, ids] : groups) {
    if (device.is_accelerator()) accelerators.push_back(device);
  }
  if (!accelerators.empty())
    require_devices(host_devices(), accelerators, saved, document.name, ApiLanguage::cpp);

  std::vector<c10::Storage> storages(document.storages.size());
  for (const auto& [device, ids] : groups) {
    device.is_cpu() ? read_to_host(document, ids, storages)
                    : read_to_device(document, ids, c10::Device(device.str()), storages);
  }
  return storages;
}

}  // namespace ferry::detail

#include "storages.h"

#include <ATen/ops/empty.h>
#include <c10/core/CPUAllocator.h>

#include <map>
#include <set>

#include "bridge.h"
#include "device_copier.h"
#include "graph/values.h"
#include "load/host_storages.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

constexpr std::int64_t kStagingBytes = 16 << 20;

at::Tensor bytes_of(const at::Tensor& bytes, std::uint64_t offset, std::uint64_t size) {
  return bytes.narrow(0, static_cast<std::int64_t>(offset), static_cast<std::int64_t>(size));
}

/// Returns `bytes` on the device, or on the host if the device is full.
at::Tensor sent_if_room(const at::Tensor& bytes, c10::Device device) {
  try {
    return bytes.to(device);
  } catch (const c10::OutOfMemoryError&) {
    return bytes;
  }
}

void read_to_host(const Document& document, const std::vector<StorageId>& ids,
                  std::vector<c10::Storage>& storages) {
  HostStorages host(document, ids, {});
  for (std::size_t i = 0; i < ids.size(); ++i) {
    const HostBytes bytes = host.take(i);
    // The allocator lets this storage be resized like any other.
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
  for_each_slice(StagedReader(blobs_of(document, ids), true), document, ids, device,
                 [&](const StagedReader::Slice& slice, const at::Tensor& bytes) {
                   bytes_of(targets[slice.blob], slice.offset, slice.size).copy_(bytes);
                 });
}

}  // namespace

void for_each_slice(StagedReader reader, const Document& document, std::span<const StorageId> storages,
                    c10::Device device,
                    const std::function<void(const StagedReader::Slice&, const at::Tensor& bytes)>& take) {
  const at::Tensor buffer = staging_buffer(kStagingBytes, device);
  const std::span memory(static_cast<std::byte*>(buffer.data_ptr()), buffer.nbytes());
  for (auto slices = reader.fill(memory); !slices.empty(); slices = reader.fill(memory)) {
    for (const std::vector<StagedReader::Slice>& transfer : group_transfers(slices)) {
      const std::uint64_t start = transfer.front().at;
      at::Tensor sent = bytes_of(buffer, start, transfer.back().at + transfer.back().size - start);
      if (transfer.size() > 1) sent = sent_if_room(sent, device);
      for (const StagedReader::Slice& slice : transfer)
        take(slice, bytes_of(sent, slice.at - start, slice.size));
    }
  }
  if (const auto& damage = reader.damage())
    fail_damaged_storage(document, storages[damage->blob], damage->cause);
}

void require_storage_devices(const Document& document, std::span<const StorageId> storages,
                             const std::vector<Device>& saved) {
  std::set<Device> accelerators;
  for (const StorageId id : storages) {
    if (document.storages[id].device.is_accelerator()) accelerators.insert(document.storages[id].device);
  }
  if (accelerators.empty()) return;
  require_devices(host_devices(), std::vector(accelerators.begin(), accelerators.end()), saved, document.name,
                  ApiLanguage::cpp);
}

std::vector<c10::Storage> read_torch_storages(const Document& document, const std::vector<Device>& saved) {
  const std::vector<StorageId> used = used_storages(document, Reach::own_file);
  require_storage_devices(document, used, saved);
  std::map<Device, std::vector<StorageId>> groups;
  for (const StorageId id : used) groups[document.storages[id].device].push_back(id);

  std::vector<c10::Storage> storages(document.storages.size());
  for (const auto& [device, ids] : groups) {
    device.is_cpu() ? read_to_host(document, ids, storages)
                    : read_to_device(document, ids, c10::Device(device.str()), storages);
  }
  return storages;
}

}  // namespace ferry::detail

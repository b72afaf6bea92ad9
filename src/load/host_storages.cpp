#include "load/host_storages.h"

#include <algorithm>
#include <map>

#include "graph/values.h"
#include "io/transfer/locate.h"
#include "ops/verify.h"

namespace ferry::detail {
namespace {

/// Returns the alignment that each storage needs, which is the size of the widest dtype that views it.
std::vector<std::uint64_t> alignments(const Document& document) {
  const Graph& graph = document.graph;
  std::vector<std::uint64_t> widest(document.storages.size(), 1);
  for (const NodeId node : reachable_nodes(document)) {
    const StorageId id = own_storage(graph, node);
    if (id == kNoStorage) continue;
    const DType dtype = graph.is(node, Kind::tensor) ? graph.tensor(node).dtype
                                                     : graph.storage(node).dtype.value_or(DType::uint8);
    widest[id] = std::max<std::uint64_t>(widest[id], item_size(dtype));
  }
  return widest;
}

void release_mapping(void* context) noexcept {
  delete static_cast<std::shared_ptr<os::MappedMemory>*>(context);
}

}  // namespace

HostStorages::HostStorages(const Document& document, std::span<const StorageId> storages,
                           const HostOptions& options)
    : places_(storages.size()) {
  if (options.mapping != Mapping::none) map(document, storages, options);
  std::vector<StorageId> unmapped;
  std::vector<std::uint64_t> sizes;
  for (std::size_t i = 0; i < storages.size(); ++i) {
    if (places_[i].file) continue;
    places_[i].at = unmapped.size();
    unmapped.push_back(storages[i]);
    sizes.push_back(document.storages[storages[i]].blob.size());
  }
  HostArena& arena = arena_.emplace(sizes);
  read_storages(
      document, unmapped, blobs_of(document, unmapped), arena.pointers(),
      {options.verify, options.progress, [&arena](std::span<std::byte> range) { arena.prepare(range); }});
}

void HostStorages::map(const Document& document, std::span<const StorageId> storages,
                       const HostOptions& options) {
  const std::vector<Blob> blobs = blobs_of(document, storages);
  const Locations found = find_data(blobs, options.progress, 0);
  for (const BlobDamage& damage : found.damage)
    fail_damaged_storage(document, storages[damage.blob], damage.cause);
  const std::vector<std::uint64_t> alignment = alignments(document);
  std::map<const Source*, std::shared_ptr<os::MappedMemory>> files;
  std::vector<StorageId> mapped;
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    const Blob& blob = blobs[i];
    if (blob.stored_size == 0 || blob.filter || blob.source->file() == nullptr ||
        found.offsets[i] % alignment[storages[i]] != 0)
      continue;
    std::shared_ptr<os::MappedMemory>& file = files[blob.source.get()];
    if (!file) {
      file = std::make_shared<os::MappedMemory>(*blob.source->file(), blob.source->size(),
                                                options.mapping == Mapping::shared, blob.source->name());
    }
    places_[i] = {file, found.offsets[i]};
    mapped.push_back(storages[i]);
  }
  if (options.verify) require_intact(document, mapped, options.progress);
}

HostBytes HostStorages::take(std::size_t index) {
  const Place& place = places_[index];
  if (place.file)
    return {&place.file->bytes()[place.at], new std::shared_ptr<os::MappedMemory>(place.file),
            release_mapping};
  return {arena_->pointers()[place.at], arena_->take(place.at), HostArena::release};
}

}  // namespace ferry::detail

#include "load/host_storages.h"

#include <algorithm>
#include <map>
#include <new>

#include "graph/values.h"
#include "io/buffer.h"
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

constexpr std::align_val_t kHeapAlignment{64};

void release_heap(void* block) noexcept { ::operator delete(block, kHeapAlignment); }

/// Returns the size from which storages go to the arena. That is quicker to fill than the heap, but a storage
/// that outlives the others keeps a mapping and some of their memory. So the heap takes the smaller storages,
/// as far as they are too few to slow the load down.
std::uint64_t smallest_in_arena(std::span<const std::uint64_t> sizes) {
  constexpr std::uint64_t kMostOnHeap = 16 * kMiB;
  for (const std::uint64_t limit : {2 * kMiB, 64 * kKiB}) {
    std::uint64_t total = 0;
    for (const std::uint64_t size : sizes) total += size < limit ? size : 0;
    if (total <= kMostOnHeap) return limit;
  }
  return 4 * kKiB;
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
    unmapped.push_back(storages[i]);
    sizes.push_back(document.storages[storages[i]].blob.size());
  }
  const std::uint64_t smallest = smallest_in_arena(sizes);
  std::erase_if(sizes, [smallest](std::uint64_t size) { return size < smallest; });
  if (!sizes.empty()) arena_.emplace(sizes);
  std::vector<std::byte*> destinations;
  std::size_t in_arena = 0;
  for (std::size_t i = 0; i < storages.size(); ++i) {
    Place& place = places_[i];
    if (place.file) continue;
    if (const std::uint64_t size = document.storages[storages[i]].blob.size(); size < smallest) {
      place.heap.reset(static_cast<std::byte*>(::operator new(size, kHeapAlignment)));
    } else {
      place.at = in_arena++;
    }
    destinations.push_back(place.heap ? place.heap.get() : arena_->pointers()[place.at]);
  }
  const auto prepare = [this](std::span<std::byte> range) {
    if (arena_) arena_->prepare(range);
  };
  read_storages(document, unmapped, blobs_of(document, unmapped), destinations,
                {options.verify, options.progress, prepare});
}

void HostStorages::FreeOnHeap::operator()(void* block) const noexcept { release_heap(block); }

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
    places_[i] = {.file = file, .at = found.offsets[i]};
    mapped.push_back(storages[i]);
  }
  if (options.verify) require_intact(document, mapped, options.progress);
}

HostBytes HostStorages::take(std::size_t index) {
  Place& place = places_[index];
  if (std::byte* const block = place.heap.release()) return {block, block, release_heap};
  if (place.file)
    return {&place.file->bytes()[place.at], new std::shared_ptr<os::MappedMemory>(place.file),
            release_mapping};
  return {arena_->pointers()[place.at], arena_->take(place.at), HostArena::release};
}

}  // namespace ferry::detail

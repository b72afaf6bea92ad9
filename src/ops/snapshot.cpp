#include "ops/snapshot.h"

#include "graph/values.h"
#include "io/buffer.h"
#include "io/transfer/read_blobs.h"
#include "ops/verify.h"
#include "os/os.h"

namespace ferry::detail {

void SnapshotBuffer::take(Document& document, const Progress& progress) {
  const std::vector<StorageId> storages = used_storages(document);
  std::vector<Blob> blobs;
  std::vector<std::uint64_t> offsets;
  std::uint64_t size = 0;
  for (const StorageId id : storages) {
    offsets.push_back(size);
    size += round_up(blobs.emplace_back(document.storages[id].blob).size(), 64);
  }
  const bool fresh = !arena_ || size > capacity_ || size < capacity_ / 4;
  if (fresh) {
    capacity_ = size + size / 16;  // Checkpoints grow a little, and untouched pages cost nothing.
    arena_.reset();
    arena_.emplace(std::span(&capacity_, 1));
  }
  std::byte* const start = arena_->pointers().front();
  std::vector<std::byte*> destinations;
  destinations.reserve(offsets.size());
  for (const std::uint64_t offset : offsets) destinations.push_back(start + offset);
  ReadOptions options{.progress = progress};
  if (fresh) options.prepare = [this](std::span<std::byte> range) { arena_->prepare(range); };
  read_storages(document, storages, blobs, destinations, options);

  const SourcePtr copy = memory_source(document.name, {start, size}, nullptr);
  for (Storage& storage : document.storages) storage.blob = {};
  for (std::size_t i = 0; i < storages.size(); ++i) {
    document.storages[storages[i]].blob = {
        .source = copy, .offset = offsets[i], .stored_size = blobs[i].size()};
  }
}

void SnapshotBuffer::mark_reclaimable() {
  if (arena_) os::advise({arena_->pointers().front(), capacity_}, os::Advice::reclaimable);
}

}  // namespace ferry::detail

#include "io/transfer/staged_reader.h"

#include <algorithm>
#include <utility>

#include "io/buffer.h"
#include "io/damage.h"
#include "io/transfer/locate.h"
#include "io/transfer/shared_transfers.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kSliceAlignment = 64;

/// Returns the blob that yields `size` bytes of `whole` from `offset`.
Blob part_of(Blob whole, std::uint64_t offset, std::uint64_t size) {
  const auto stored = [&](std::uint64_t bytes) {
    return whole.filter ? bytes / whole.filter->out_unit() * whole.filter->in_unit() : bytes;
  };
  whole.offset += stored(offset);
  whole.stored_size = stored(size);
  return whole;
}

}  // namespace

StagedReader::StagedReader(std::vector<Blob> blobs, bool verify) : blobs_(std::move(blobs)), verify_(verify) {
  const Locations found = find_data(blobs_, {}, 0);
  if (!found.damage.empty()) damage_ = found.damage.front();
  for (std::size_t i = 0; i < blobs_.size(); ++i) {
    blobs_[i].offset = found.offsets[i];
    blobs_[i].framing = nullptr;
  }
}

std::vector<StagedReader::Slice> StagedReader::fill(std::span<std::byte> staging, const Progress& progress) {
  std::vector<Slice> slices;
  std::vector<Blob> parts;
  std::vector<std::byte*> destinations;
  const std::uint64_t room = staging.size() / kSliceAlignment * kSliceAlignment;
  for (std::uint64_t at = 0; at < room && next_blob_ < blobs_.size() && !damage_;) {
    const Blob& blob = blobs_[next_blob_];
    const std::uint64_t size = std::min(blob.size() - next_offset_, room - at);
    if (size > 0) {
      slices.push_back({next_blob_, next_offset_, size, at});
      parts.push_back(part_of(blob, next_offset_, size));
      destinations.push_back(&staging[at]);
    }
    at += round_up(size, kSliceAlignment);
    next_offset_ += size;
    if (next_offset_ < blob.size()) continue;
    ++next_blob_;
    next_offset_ = 0;
  }

  std::vector<std::uint32_t> crcs(verify_ ? parts.size() : 0);
  const std::vector<BlobDamage> unreadable =
      read_blobs(parts, destinations, {.verify = false, .progress = progress, .checksums = crcs});
  if (!unreadable.empty()) damage_ = {slices[unreadable.front().blob].blob, unreadable.front().cause};
  for (std::size_t i = 0; i < crcs.size() && !damage_; ++i) {
    const Slice& slice = slices[i];
    crc_ = slice.offset == 0 ? crcs[i] : combine_crcs(crc_, crcs[i], parts[i].stored_size);
    if (slice.offset + slice.size < blobs_[slice.blob].size()) continue;
    if (auto cause = checksum_mismatch(blobs_[slice.blob], crc_)) damage_ = {slice.blob, std::move(*cause)};
  }
  if (damage_) slices.clear();
  return slices;
}

std::vector<std::vector<StagedReader::Slice>> group_transfers(std::span<const StagedReader::Slice> slices) {
  std::vector<std::vector<StagedReader::Slice>> transfers;
  while (!slices.empty()) {
    const auto shared = slices.first(parts_in_next_transfer(slices));
    transfers.emplace_back(shared.begin(), shared.end());
    slices = slices.subspan(shared.size());
  }
  return transfers;
}

}  // namespace ferry::detail

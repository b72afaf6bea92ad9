// Reads blobs of any size through one buffer at a time, for destinations that are not host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "io/transfer/read_blobs.h"

namespace ferry::detail {

/// The caller supplies a staging buffer and has it filled again and again. That happens on the caller's own
/// thread, so it can copy the buffer to a device on its own stream each time.
class StagedReader {
 public:
  /// A slice is a part of a blob. Both offsets are multiples of 64, so a slice holds whole, aligned elements.
  struct Slice {
    std::size_t blob;
    std::uint64_t offset;  ///< Where the slice starts in the blob.
    std::uint64_t size;
    std::uint64_t at;  ///< Where the slice starts in the staging buffer.
  };

  StagedReader(std::vector<Blob> blobs, bool verify);

  /// Fills `staging`, which has at least 64 bytes, with the next slices. It returns none at the end, or when
  /// damage() is set.
  [[nodiscard]] std::vector<Slice> fill(std::span<std::byte> staging, const Progress& progress = {});

  /// A blob's checksum is verified with its last slice, so earlier slices of it may have been handed out.
  [[nodiscard]] const std::optional<BlobDamage>& damage() const { return damage_; }

 private:
  std::vector<Blob> blobs_;
  bool verify_;
  std::size_t next_blob_ = 0;
  std::uint64_t next_offset_ = 0;
  std::uint32_t crc_ = 0;  ///< The checksum so far of the blob that is being read.
  std::optional<BlobDamage> damage_;
};

/// Divides the slices of one fill into transfers. Each is one slice, or a row of small ones that should be
/// copied to the device together and handed out there.
[[nodiscard]] std::vector<std::vector<StagedReader::Slice>> group_transfers(
    std::span<const StagedReader::Slice> slices);

}  // namespace ferry::detail

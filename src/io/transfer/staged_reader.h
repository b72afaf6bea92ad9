// Reads blobs of any size through one buffer at a time, for destinations that are not host memory.
#pragma once

#include <cstddef>
#include <cstdint>
#include <optional>
#include <span>
#include <vector>

#include "io/transfer/read_blobs.h"

namespace ferry::detail {

/// The caller pulls each window on its own thread, so that it can hand it to a device on its own stream.
class StagedReader {
 public:
  /// Part of a blob. Both offsets are multiples of 64, so a slice holds whole, aligned elements.
  struct Slice {
    std::size_t blob;
    std::uint64_t offset;  ///< In the blob.
    std::uint64_t size;
    std::uint64_t at;  ///< In the window.
  };

  StagedReader(std::vector<Blob> blobs, bool verify);

  /// Fills `window`, of at least 64 bytes, with what comes next. No slices means the end, or damage().
  [[nodiscard]] std::vector<Slice> fill(std::span<std::byte> window, const Progress& progress = {});

  /// A blob's checksum is judged with its last slice, so earlier slices of it may have been handed out.
  [[nodiscard]] const std::optional<BlobDamage>& damage() const { return damage_; }

 private:
  std::vector<Blob> blobs_;
  bool verify_;
  std::size_t next_blob_ = 0;
  std::uint64_t next_offset_ = 0;
  std::uint32_t crc_ = 0;  ///< Of the blob that is under way.
  std::optional<BlobDamage> damage_;
};

}  // namespace ferry::detail

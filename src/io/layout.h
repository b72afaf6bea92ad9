// The plan of an output file, made by a format before any data is read.
#pragma once

#include <cstddef>
#include <cstdint>
#include <string>
#include <string_view>
#include <utility>
#include <vector>

#include "io/blob.h"

namespace ferry::detail {

/// Describes a file as a sequence of literal bytes with blobs inserted among them.
class Layout {
 public:
  struct Placement {
    std::uint64_t offset;         ///< Where the blob starts in the file.
    std::size_t literals_before;  ///< How many literal bytes precede it.
  };
  struct ChecksumSlot {
    std::uint64_t offset;  ///< Where the checksum starts in the file.
    std::size_t blob;
  };

  Layout() = default;
  explicit Layout(std::string literals) : size_(literals.size()), literals_(std::move(literals)) {}

  /// Makes room for that many blobs with two checksums each, and for that many literal bytes.
  void reserve(std::size_t blobs, std::size_t literals) {
    blobs_.reserve(blobs);
    placements_.reserve(blobs);
    checksum_slots_.reserve(2 * blobs);
    literals_.reserve(literals);
  }

  void add_bytes(std::string_view bytes) {
    literals_ += bytes;
    size_ += bytes.size();
  }

  /// Returns the blob's index.
  std::size_t add_blob(Blob blob) {
    placements_.push_back({size_, literals_.size()});
    size_ += blob.size();
    blobs_.push_back(std::move(blob));
    return blobs_.size() - 1;
  }

  /// Adds four bytes that will hold the little-endian CRC-32 of an earlier blob's output bytes.
  void add_checksum_of(std::size_t blob) {
    checksum_slots_.push_back({size_, blob});
    add_bytes({"\0\0\0\0", 4});
  }

  /// Adds all of `other`, whose blobs follow those so far.
  void append(const Layout& other) {
    for (const Placement& placed : other.placements_)
      placements_.push_back({size_ + placed.offset, literals_.size() + placed.literals_before});
    for (const ChecksumSlot& slot : other.checksum_slots_)
      checksum_slots_.push_back({size_ + slot.offset, blobs_.size() + slot.blob});
    blobs_.insert(blobs_.end(), other.blobs_.begin(), other.blobs_.end());
    literals_ += other.literals_;
    size_ += other.size_;
  }

  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::string_view literals() const { return literals_; }
  [[nodiscard]] std::string take_literals() && { return std::move(literals_); }
  [[nodiscard]] const std::vector<Blob>& blobs() const { return blobs_; }
  [[nodiscard]] const std::vector<Placement>& placements() const { return placements_; }
  [[nodiscard]] const std::vector<ChecksumSlot>& checksum_slots() const { return checksum_slots_; }

 private:
  std::uint64_t size_ = 0;
  std::string literals_;
  std::vector<Blob> blobs_;
  std::vector<Placement> placements_;
  std::vector<ChecksumSlot> checksum_slots_;
};

}  // namespace ferry::detail

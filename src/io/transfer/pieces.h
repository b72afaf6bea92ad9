// The inner loop of read_blobs() and write_layout(). It reads, checksums, converts and checksums again, while
// the bytes are in the processor's cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "io/blob.h"
#include "io/transfer/cold_reads.h"
#include "io/transfer/read_blobs.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {

/// The work on one range of a blob. The range holds a whole number of the filter's units.
struct Piece {
  std::size_t blob = 0;
  std::uint64_t stored_size = 0;
  const Filter* filter = nullptr;
  std::byte* out = nullptr;  ///< If this is null, the bytes are only checksummed.
  bool checksum_stored = false;
  bool checksum_out = false;
  std::uint64_t stored_offset = 0;  ///< This is where it starts in its blob. Only an observer needs it.

  // Processing the piece sets these.
  std::uint32_t stored_crc = 0;
  std::uint32_t out_crc = 0;
  std::optional<std::string> damage{};

  /// Returns the size of `stored` bytes after the filter.
  [[nodiscard]] std::uint64_t converted(std::uint64_t stored) const {
    return filter != nullptr ? stored / filter->in_unit() * filter->out_unit() : stored;
  }
};

struct PieceHooks {
  std::function<void(std::span<std::byte>)> prepare{};  ///< See ReadOptions::prepare.
  std::function<void(std::uint64_t)> advance{};         ///< It gets the count of stored bytes just done.
  BlobObserver observe{};
  ColdReads* cold = nullptr;  ///< This is set if the sources are not in the page cache.
};

/// Processes a piece whose stored bytes are all in memory.
void process_piece(Piece& piece, std::span<const std::byte> stored, const PieceHooks& hooks);

/// Reads and processes the pieces of a run. The `index` of each range selects its piece.
void read_pieces(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks);

}  // namespace ferry::detail

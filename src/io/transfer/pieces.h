// The inner loop of both transfer engines: read, checksum, convert and checksum again, all in cache.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>

#include "io/blob.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {

/// What to do with one extent of a blob: a whole number of its filter's units.
struct Piece {
  std::size_t blob = 0;
  std::uint64_t stored_size = 0;
  const Filter* filter = nullptr;
  std::byte* out = nullptr;  ///< Null to checksum only.
  bool sum_stored = false;
  bool sum_out = false;

  // Results.
  std::uint32_t stored_crc = 0;
  std::uint32_t out_crc = 0;
  std::optional<std::string> damage{};

  /// What `stored` bytes become.
  [[nodiscard]] std::uint64_t converted(std::uint64_t stored) const {
    return filter != nullptr ? stored / filter->in_unit() * filter->out_unit() : stored;
  }
};

struct PieceHooks {
  std::function<void(std::span<std::byte>)> prepare{};  ///< As ReadOptions::prepare.
  std::function<void(std::uint64_t)> advance{};         ///< Told of stored bytes as they are done.
};

/// Carries out a piece whose stored bytes are all at hand.
void deliver_whole(Piece& piece, std::span<const std::byte> stored, const PieceHooks& hooks);

/// Carries out the pieces that the indices of the run's extents name.
void read_pieces(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks);

}  // namespace ferry::detail

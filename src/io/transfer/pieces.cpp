#include "io/transfer/pieces.h"

#include <algorithm>
#include <cstring>

#include "io/damage.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

/// Where the `size` stored bytes that follow the first `done` go.
std::span<std::byte> destination(const Piece& piece, std::uint64_t done, std::size_t size,
                                 const PieceHooks& hooks) {
  if (piece.out == nullptr) return {};
  const std::span<std::byte> out(piece.out + piece.converted(done), piece.converted(size));
  if (hooks.prepare) hooks.prepare(out);
  return out;
}

/// For bytes that are stored as they are wanted, one sum serves for both.
void sum_unfiltered(Piece& piece, std::span<const std::byte> bytes) {
  if (piece.sum_stored || piece.sum_out) piece.out_crc = piece.stored_crc = crc32(piece.stored_crc, bytes);
}

void deliver(Piece& piece, std::span<const std::byte> stored, std::span<std::byte> out) {
  if (out.empty()) {
    sum_unfiltered(piece, stored);
  } else if (piece.filter == nullptr) {
    std::memcpy(out.data(), stored.data(), out.size());
    sum_unfiltered(piece, out);  // The copy, since borrowed memory may be changing.
  } else {
    if (piece.sum_stored) piece.stored_crc = crc32(piece.stored_crc, stored);
    piece.filter->apply(stored.data(), out.data(), stored.size() / piece.filter->in_unit());
    if (piece.sum_out) piece.out_crc = crc32(piece.out_crc, out);
  }
}

void read_alone(const WantedRange& extent, Piece& piece, Buffer& buffer, const PieceHooks& hooks) {
  const std::size_t request = read_costs(*extent.source).request;
  try {
    for (std::uint64_t done = 0; done < extent.size; done += request) {
      const std::size_t size = std::min<std::uint64_t>(request, extent.size - done);
      const std::span<std::byte> out = destination(piece, done, size, hooks);
      if (piece.filter == nullptr && !out.empty()) {
        extent.source->read(extent.offset + done, out);
        sum_unfiltered(piece, out);
      } else {
        deliver(piece, fetch(*extent.source, extent.offset + done, size, buffer), out);
      }
      hooks.advance(size);
    }
  } catch (const BlobError& error) {
    piece.damage = error.detail();
  }
}

/// False if the run cannot be decoded, which does not yet say which of its pieces are damaged.
bool read_together(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks) {
  std::span<const std::byte> bytes;
  try {
    bytes = fetch(*run.source, run.offset, run.size, buffer);
  } catch (const BlobError&) {
    return false;
  }
  std::uint64_t done = 0;
  for (const WantedRange& extent : run.extents) {
    deliver_whole(pieces[extent.index], bytes.subspan(extent.offset - run.offset, extent.size), hooks);
    done += extent.size;
  }
  hooks.advance(done);
  return true;
}

}  // namespace

void deliver_whole(Piece& piece, std::span<const std::byte> stored, const PieceHooks& hooks) {
  deliver(piece, stored, destination(piece, 0, stored.size(), hooks));
}

void read_pieces(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks) {
  if (run.extents.size() > 1 && read_together(run, pieces, buffer, hooks)) return;
  for (const WantedRange& extent : run.extents) read_alone(extent, pieces[extent.index], buffer, hooks);
}

}  // namespace ferry::detail

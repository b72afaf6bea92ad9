#include "io/transfer/pieces.h"

#include <algorithm>
#include <cstring>

#include "io/damage.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

/// Returns the destination of the `size` stored bytes that follow the first `done`.
std::span<std::byte> destination(const Piece& piece, std::uint64_t done, std::size_t size,
                                 const PieceHooks& hooks) {
  if (piece.out == nullptr) return {};
  const std::span<std::byte> out(piece.out + piece.converted(done), piece.converted(size));
  if (hooks.prepare) hooks.prepare(out);
  return out;
}

/// Without a filter the stored bytes are the output, so one checksum serves for both.
void checksum_unfiltered(Piece& piece, std::span<const std::byte> bytes) {
  if (piece.checksum_stored || piece.checksum_out)
    piece.out_crc = piece.stored_crc = crc32(piece.stored_crc, bytes);
}

void process_bytes(Piece& piece, std::span<const std::byte> stored, std::span<std::byte> out) {
  if (out.empty()) {
    checksum_unfiltered(piece, stored);
  } else if (piece.filter == nullptr) {
    std::memcpy(out.data(), stored.data(), out.size());
    checksum_unfiltered(piece, out);  // The source may be changing, so this uses the copy.
  } else {
    if (piece.checksum_stored) piece.stored_crc = crc32(piece.stored_crc, stored);
    piece.filter->apply(stored.data(), out.data(), stored.size() / piece.filter->in_unit());
    if (piece.checksum_out) piece.out_crc = crc32(piece.out_crc, out);
  }
}

/// Shows an observer the stored bytes that follow the first `done` of a piece.
void show(const Piece& piece, std::uint64_t done, std::span<const std::byte> bytes, const PieceHooks& hooks) {
  if (!hooks.observe || piece.out != nullptr) return;
  Buffer buffer;
  if (piece.filter != nullptr) {
    const std::span<std::byte> converted = buffer.get(piece.converted(bytes.size()));
    piece.filter->apply(bytes.data(), converted.data(), bytes.size() / piece.filter->in_unit());
    bytes = converted;
  }
  hooks.observe(piece.blob, piece.converted(piece.stored_offset + done), bytes);
}

void read_separately(const WantedRange& range, Piece& piece, Buffer& buffer, const PieceHooks& hooks) {
  const Source& source = *range.source;
  const std::size_t request = read_costs(source).request;
  try {
    for (std::uint64_t done = 0; done < range.size;) {
      std::span<const std::byte> ahead;
      if (hooks.cold != nullptr)
        ahead = hooks.cold->fetch(source, range.offset + done,
                                  std::min<std::uint64_t>(ColdReads::kRequest, range.size - done));
      do {
        const std::size_t size =
            std::min<std::uint64_t>(request, ahead.empty() ? range.size - done : ahead.size());
        const std::span<std::byte> out = destination(piece, done, size, hooks);
        if (ahead.empty() && piece.filter == nullptr && !out.empty()) {
          source.read(range.offset + done, out);
          checksum_unfiltered(piece, out);
        } else {
          const std::span<const std::byte> stored =
              ahead.empty() ? fetch(source, range.offset + done, size, buffer) : ahead.first(size);
          process_bytes(piece, stored, out);
          show(piece, done, stored, hooks);
        }
        ahead = ahead.subspan(std::min(size, ahead.size()));
        done += size;
        hooks.advance(size);
      } while (!ahead.empty());
    }
  } catch (const BlobError& error) {
    piece.damage = error.detail();
  }
}

/// Reads a run in one request. Returns false if it cannot be decoded, and the caller then has to find out
/// which of its pieces are damaged.
bool read_together(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks) {
  std::span<const std::byte> bytes;
  try {
    bytes = fetch(*run.source, run.offset, run.size, buffer);
  } catch (const BlobError&) {
    return false;
  }
  std::uint64_t done = 0;
  for (const WantedRange& range : run.ranges) {
    process_piece(pieces[range.index], bytes.subspan(range.offset - run.offset, range.size), hooks);
    done += range.size;
  }
  hooks.advance(done);
  return true;
}

}  // namespace

void process_piece(Piece& piece, std::span<const std::byte> stored, const PieceHooks& hooks) {
  process_bytes(piece, stored, destination(piece, 0, stored.size(), hooks));
  show(piece, 0, stored, hooks);
}

void read_pieces(const Run& run, std::span<Piece> pieces, Buffer& buffer, const PieceHooks& hooks) {
  if (run.ranges.size() > 1 && read_together(run, pieces, buffer, hooks)) return;
  for (const WantedRange& range : run.ranges) read_separately(range, pieces[range.index], buffer, hooks);
}

}  // namespace ferry::detail

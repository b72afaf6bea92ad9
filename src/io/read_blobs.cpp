#include "io/read_blobs.h"

#include <algorithm>

#include "io/crc32.h"
#include "io/damage.h"
#include "io/locate.h"
#include "io/pieces.h"

namespace ferry::detail {
namespace {

/// Larger blobs are shared among threads in pieces of this size.
constexpr std::uint64_t kPieceSize = 8 * kMiB;

/// The pieces are in the order of their blobs.
struct Work {
  std::vector<Piece> pieces;
  std::vector<WantedRange> extents;

  void add(const Blob& blob, std::uint64_t offset, Piece piece) {
    const bool sequential = blob.source && blob.source->access() == Source::Access::sequential;
    for (std::uint64_t done = 0; done < blob.stored_size; done += piece.stored_size) {
      piece.stored_size = sequential ? blob.stored_size : std::min(kPieceSize, blob.stored_size - done);
      extents.push_back({blob.source.get(), offset + done, piece.stored_size, pieces.size()});
      pieces.push_back(piece);
      if (piece.out != nullptr) piece.out += piece.converted(piece.stored_size);
    }
  }
};

using Causes = std::vector<std::optional<std::string>>;

std::vector<BlobDamage> judge(std::span<const Blob> blobs, std::span<const Piece> pieces, Causes causes,
                              const ReadOptions& options) {
  std::vector<std::uint32_t> crcs(blobs.size());
  for (const Piece& piece : pieces) {
    crcs[piece.blob] = crc32_concat(crcs[piece.blob], piece.stored_crc, piece.stored_size);
    if (!causes[piece.blob]) causes[piece.blob] = piece.damage;
  }
  if (!options.checksums.empty()) std::ranges::copy(crcs, options.checksums.begin());
  std::vector<BlobDamage> damage;
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    std::optional<std::string>& cause = causes[i];
    if (!cause && options.verify) cause = checksum_mismatch(blobs[i], crcs[i]);
    if (cause) damage.push_back({i, std::move(*cause)});
  }
  return damage;
}

}  // namespace

std::vector<BlobDamage> read_blobs(std::span<const Blob> blobs, std::span<std::byte* const> destinations,
                                   const ReadOptions& options) {
  std::uint64_t total = 0;
  for (const Blob& blob : blobs) total += blob.stored_size;
  Locations found = find_data(blobs, options.progress, total);
  Causes causes(blobs.size());
  for (BlobDamage& damage : found.damage) causes[damage.blob] = std::move(damage.cause);

  Work work;
  work.pieces.reserve(blobs.size());
  work.extents.reserve(blobs.size());
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    if (causes[i]) continue;
    work.add(blobs[i], found.offsets[i],
             {.blob = i,
              .filter = blobs[i].filter.get(),
              .out = destinations.empty() ? nullptr : destinations[i],
              .sum_stored = !options.checksums.empty() || (options.verify && blobs[i].crc.has_value())});
  }

  Crew crew(options.progress, total);
  const PieceHooks hooks{options.prepare, [&](std::uint64_t bytes) { crew.advance(bytes); }};
  for_each_run(merge_extents(work.extents), crew,
               [&](const Run& run, Buffer& buffer) { read_pieces(run, work.pieces, buffer, hooks); });
  return judge(blobs, work.pieces, std::move(causes), options);
}

}  // namespace ferry::detail

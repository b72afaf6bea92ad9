#include "io/transfer/read_blobs.h"

#include <algorithm>

#include "io/damage.h"
#include "io/transfer/locate.h"
#include "io/transfer/pieces.h"
#include "kernels/crc32.h"

namespace ferry::detail {
namespace {

/// Larger blobs are shared among threads in pieces of this size.
constexpr std::uint64_t kPieceSize = 8 * kMiB;
static_assert(kPieceSize / 4 % kObservedInOrder == 0, "A cast shrinks a piece to a quarter at most.");

/// In a typical checkpoint, a record's header with its name and padding fits in this many bytes.
constexpr std::uint64_t kTypicalHeaderSize = 512;

/// Lists the pieces to read, with those of each blob in order.
struct Work {
  std::vector<Piece> pieces;
  std::vector<WantedRange> ranges;

  void add(const Blob& blob, std::uint64_t offset, Piece piece) {
    const bool sequential = blob.source && blob.source->access() == Source::Access::sequential;
    for (std::uint64_t done = 0; done < blob.stored_size; done += piece.stored_size) {
      piece.stored_size = sequential ? blob.stored_size : std::min(kPieceSize, blob.stored_size - done);
      piece.stored_offset = done;
      ranges.push_back({blob.source.get(), offset + done, piece.stored_size, pieces.size()});
      pieces.push_back(piece);
      if (piece.out != nullptr) piece.out += piece.converted(piece.stored_size);
    }
  }
};

Piece first_piece(std::span<const Blob> blobs, std::size_t i, std::span<std::byte* const> destinations,
                  const ReadOptions& options) {
  return {.blob = i,
          .stored_size = blobs[i].stored_size,
          .filter = blobs[i].filter.get(),
          .out = destinations.empty() ? nullptr : destinations[i],
          .checksum_stored = !options.checksums.empty() || (options.verify && blobs[i].crc.has_value())};
}

/// Where requests are expensive, a separate pass over the headers would cost a request for each record, or
/// would fetch tiny records twice.
bool is_read_with_its_header(const Blob& blob) {
  return blob.framing != nullptr && blob.source && blob.source->access() == Source::Access::bulk &&
         blob.stored_size <= read_costs(*blob.source).small &&
         lies_within(*blob.source, blob.offset, blob.framing->header_size);
}

/// Reads small records together with their headers, and returns the finished pieces. A record with an unusual
/// or a bad header is left to the caller.
std::vector<Piece> read_small_records(std::span<const Blob> blobs, std::span<std::byte* const> destinations,
                                      const ReadOptions& options, std::uint64_t total) {
  std::vector<WantedRange> records;
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    const Blob& blob = blobs[i];
    if (!is_read_with_its_header(blob)) continue;
    const std::uint64_t header = blob.known_distance > 0 ? blob.known_distance : kTypicalHeaderSize;
    const std::uint64_t size = std::min(header + blob.stored_size, blob.source->size() - blob.offset);
    records.push_back({blob.source.get(), blob.offset, size, i});
  }
  if (records.empty()) return {};
  std::vector<std::optional<Piece>> pieces(blobs.size());
  WorkerGroup workers(options.progress, total);
  for_each_run(merge_ranges(records), workers, [&](const Run& run, Buffer& buffer) {
    const std::span<const std::byte> bytes = fetch(*run.source, run.offset, run.size, buffer);
    for (const WantedRange& range : run.ranges) {
      const Blob& blob = blobs[range.index];
      const std::span<const std::byte> record = bytes.subspan(range.offset - run.offset);
      const auto distance = blob.framing->data_offset(record.first(blob.framing->header_size));
      if (!distance || *distance + blob.stored_size > record.size()) continue;
      Piece& piece = pieces[range.index].emplace(first_piece(blobs, range.index, destinations, options));
      process_piece(piece, record.subspan(*distance, blob.stored_size),
                    {.prepare = options.prepare, .observe = options.observe});
    }
  });
  std::vector<Piece> done;
  for (std::optional<Piece>& piece : pieces) {
    if (piece) done.push_back(std::move(*piece));
  }
  return done;
}

using Causes = std::vector<std::optional<std::string>>;

/// Combines the pieces' checksums, and returns the blobs that are unreadable or have the wrong checksum.
std::vector<BlobDamage> find_damage(std::span<const Blob> blobs, std::span<const Piece> pieces, Causes causes,
                                    const ReadOptions& options) {
  std::vector<std::uint32_t> crcs(blobs.size());
  for (const Piece& piece : pieces) {
    crcs[piece.blob] = combine_crcs(crcs[piece.blob], piece.stored_crc, piece.stored_size);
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
  Work work{.pieces = read_small_records(blobs, destinations, options, total), .ranges = {}};
  std::vector<Blob> unread;  // This is a copy of `blobs` in which those already read are empty.
  if (!work.pieces.empty()) unread.assign(blobs.begin(), blobs.end());
  for (const Piece& piece : work.pieces) {
    unread[piece.blob] = {};
    total -= piece.stored_size;
  }
  const std::span<const Blob> rest = unread.empty() ? blobs : std::span<const Blob>(unread);

  Locations found = find_data(rest, options.progress, total, Headers::always);
  Causes causes(blobs.size());
  for (BlobDamage& damage : found.damage) causes[damage.blob] = std::move(damage.cause);

  work.pieces.reserve(blobs.size());
  work.ranges.reserve(blobs.size());
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    if (!causes[i]) work.add(rest[i], found.offsets[i], first_piece(blobs, i, destinations, options));
  }

  WorkerGroup workers(options.progress, total);
  const std::vector<Run> runs = merge_ranges(work.ranges);
  std::optional<ColdReads> cold;
  if (ColdReads::are_needed(runs)) cold.emplace();
  const PieceHooks hooks{options.prepare, [&](std::uint64_t bytes) { workers.advance(bytes); },
                         options.observe, cold ? &*cold : nullptr};
  for_each_run(
      runs, workers, [&](const Run& run, Buffer& buffer) { read_pieces(run, work.pieces, buffer, hooks); },
      cold ? Cache::cold : Cache::warm);
  return find_damage(blobs, work.pieces, std::move(causes), options);
}

}  // namespace ferry::detail

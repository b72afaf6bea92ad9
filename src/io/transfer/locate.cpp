#include "io/transfer/locate.h"

#include "base/text.h"
#include "io/damage.h"
#include "io/transfer/read_plan.h"

namespace ferry::detail {
namespace {

using DataOffsets = std::vector<std::optional<std::uint64_t>>;

bool is_framed(const Blob& blob) { return blob.framing != nullptr && blob.source; }

/// Headers that lie far apart cost a wait each if their file is not cached. One of them stands for all.
Cache cache_for(std::span<const Run> runs) {
  constexpr std::size_t kFewHeaders = 16;
  if (runs.size() < kFewHeaders) return Cache::warm;
  const Run& sample = runs[runs.size() / 2];
  const std::shared_ptr<const os::File> file = sample.source->file();
  return file && os::is_uncached(*file, sample.offset) ? Cache::cold : Cache::warm;
}

/// Returns the distance from header to data for each framed blob whose header is valid.
DataOffsets read_headers(std::span<const Blob> blobs, const Progress& progress, std::uint64_t total,
                         Headers which) {
  DataOffsets distances(blobs.size());
  std::vector<WantedRange> headers;
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    const Blob& blob = blobs[i];
    if (is_framed(blob) && blob.known_distance > 0 && which == Headers::unless_known) {
      distances[i] = blob.known_distance;
    } else if (is_framed(blob) && lies_within(*blob.source, blob.offset, blob.framing->header_size)) {
      headers.push_back({blob.source.get(), blob.offset, blob.framing->header_size, i});
    }
  }
  if (headers.empty()) return distances;
  WorkerGroup workers(
      progress ? Progress([&](std::uint64_t, std::uint64_t) { progress(0, total); }) : Progress(), 0);
  const std::vector<Run> runs = merge_ranges(headers);
  const auto read = [&](const Run& run, Buffer& buffer) {
    const std::span<const std::byte> bytes = fetch(*run.source, run.offset, run.size, buffer);
    for (const WantedRange& header : run.ranges) {
      distances[header.index] =
          blobs[header.index].framing->data_offset(bytes.subspan(header.offset - run.offset, header.size));
    }
  };
  for_each_run(runs, workers, read, cache_for(runs));
  return distances;
}

bool fits(const Blob& blob, std::uint64_t distance) {
  if (!blob.source) return blob.stored_size == 0;
  return lies_within(*blob.source, blob.offset, distance) &&
         lies_within(*blob.source, blob.offset + distance, blob.stored_size);
}

}  // namespace

Locations find_data(std::span<const Blob> blobs, const Progress& progress, std::uint64_t total,
                    Headers which) {
  const DataOffsets distances = read_headers(blobs, progress, total, which);
  Locations found;
  found.offsets.reserve(blobs.size());
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    const Blob& blob = blobs[i];
    const std::uint64_t distance = distances[i].value_or(0);
    found.offsets.push_back(blob.offset + distance);
    if (is_framed(blob) && !distances[i]) {
      found.damage.push_back({i, text("there is no valid record header at offset {}", blob.offset)});
    } else if (!fits(blob, distance)) {
      found.damage.push_back({i, text("the record of {} at offset {} passes the end of the file",
                                      counted(blob.stored_size, "byte"), blob.offset)});
    }
  }
  return found;
}

void locate(std::span<Blob> blobs) {
  const Locations found = find_data(blobs);
  if (!found.damage.empty()) {
    const BlobDamage& first = found.damage.front();
    const SourcePtr& source = blobs[first.blob].source;
    throw BlobError(source ? source->name() : "the checkpoint", first.cause);
  }
  for (std::size_t i = 0; i < blobs.size(); ++i) {
    blobs[i].offset = found.offsets[i];
    blobs[i].framing = nullptr;
  }
}

}  // namespace ferry::detail

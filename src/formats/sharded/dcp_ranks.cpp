#include "formats/sharded/dcp_ranks.h"

#include <algorithm>
#include <charconv>
#include <map>
#include <set>
#include <tuple>

#include "base/fail.h"
#include "base/paths.h"
#include "codec/zip_reader.h"

namespace ferry::detail {
namespace {

/// Returns N if `name` is `__N` followed by `separator`.
std::optional<std::uint32_t> leading_rank(std::string_view name, std::string_view separator) {
  if (!name.starts_with("__")) return std::nullopt;
  std::uint32_t rank = 0;
  const auto [end, error] = std::from_chars(name.data() + 2, name.data() + name.size(), rank);
  const bool fits =
      error == std::errc() && std::string_view(end, name.data() + name.size()).starts_with(separator);
  return fits ? std::optional(rank) : std::nullopt;
}

/// Returns one more than the highest rank that has left a file.
std::uint64_t count_ranks(const std::filesystem::path& folder) {
  std::uint64_t count = 0;
  for (const std::string& name : list_folder(folder)) {
    if (const auto rank = name.ends_with(".distcp") ? leading_rank(name, "_") : rank_of_metadata(name))
      count = std::max(count, std::uint64_t{*rank} + 1);
  }
  return count;
}

/// A chunk is a zip file, so its directory tells its content without reading it.
std::vector<std::uint32_t> content_checksums(SourcePtr chunk) {
  std::vector<std::uint32_t> checksums;
  const ZipReader zip(std::move(chunk));
  for (const ZipEntry& entry : zip.entries()) {
    if (!entry.name.ends_with("serialization_id")) checksums.push_back(entry.crc);
  }
  return checksums;
}

}  // namespace

std::optional<std::uint32_t> rank_of_metadata(std::string_view name) {
  return name.ends_with(".metadata") ? leading_rank(name, ".metadata") : std::nullopt;
}

RankMerge merge_ranks(const std::filesystem::path& folder, std::string_view name) {
  RankMerge merge;
  std::map<std::string, std::size_t> items;
  std::map<std::tuple<std::size_t, std::vector<std::int64_t>, std::vector<std::int64_t>>, std::size_t> chunks;
  const std::uint64_t ranks = count_ranks(folder);
  for (std::uint64_t rank = 0; rank < ranks; ++rank) {
    const std::string& listing = merge.listings.emplace_back(text("__{}.metadata", rank));
    if (file_kind(folder / listing) != FileKind::file) {
      fail(ErrorKind::damaged, text("{} is incomplete: {} is missing.", name, listing),
           "Copy every rank's files into the folder. If the save did not finish, use an earlier checkpoint.");
    }
    for (DcpItem& item : read_dcp_metadata(*open_file(folder / listing))) {
      std::vector<DcpItem::Chunk> own = std::exchange(item.chunks, {});
      const auto [place, is_new] = items.try_emplace(item.key, merge.items.size());
      DcpItem& merged = is_new ? merge.items.emplace_back(item) : merge.items[place->second];
      if (merged.dtype != item.dtype || merged.shape != item.shape) {
        fail(
            ErrorKind::format,
            text("the ranks of {} saved {} with different shapes or types.", name, escaped(item.key)),
            "Such a value belongs to one rank. Load it with torch.distributed.checkpoint, on as many ranks.");
      }
      for (DcpItem::Chunk& chunk : own) {
        const auto [first, is_first] =
            chunks.try_emplace({place->second, chunk.offsets, chunk.sizes}, merged.chunks.size());
        is_first ? merged.chunks.push_back(std::move(chunk))
                 : merge.replicas.push_back({place->second, first->second, std::move(chunk)});
      }
    }
  }
  return merge;
}

void report_replicas(const RankMerge& merge,
                     const std::function<SourcePtr(const DcpItem&, const DcpItem::Chunk&)>& open,
                     Document& document) {
  if (merge.replicas.empty()) return;
  std::set<std::string> differing;
  for (const RankMerge::Replica& replica : merge.replicas) {
    const DcpItem& item = merge.items[replica.item];
    if (content_checksums(open(item, replica.chunk)) !=
        content_checksums(open(item, item.chunks[replica.first])))
      differing.insert(escaped(item.key));
  }
  document.unexamined.push_back(
      text("{} (saved by a lower rank too)", counted(merge.replicas.size(), "replica")));
  if (differing.empty()) return;
  document.warnings.push_back(
      text("The ranks of {} saved different values for {}. Only those of the lowest rank are read.",
           document.name, listed(std::vector(differing.begin(), differing.end()))));
}

}  // namespace ferry::detail

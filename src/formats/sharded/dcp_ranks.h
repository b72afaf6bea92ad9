// With use_collectives=False each rank writes its own `__N.metadata`, and saves replicated values again.
#pragma once

#include <filesystem>
#include <functional>
#include <optional>

#include "formats/sharded/dcp_metadata.h"
#include "graph/document.h"

namespace ferry::detail {

struct RankMerge {
  /// A replica is a chunk that a lower rank has saved too.
  struct Replica {
    std::size_t item;
    std::size_t first;  ///< This is the position of the lower rank's chunk in the item.
    DcpItem::Chunk chunk;
  };

  std::vector<DcpItem> items{};
  std::vector<Replica> replicas{};
  std::vector<std::string> listings{};  ///< These are the names of the metadata files.
};

/// Returns N for the name `__N.metadata`.
[[nodiscard]] std::optional<std::uint32_t> rank_of_metadata(std::string_view name);

/// Reads the metadata of every rank in `folder`, which messages call `name`.
[[nodiscard]] RankMerge merge_ranks(const std::filesystem::path& folder, std::string_view name);

/// Notes that replicas are not read, and warns of those whose checksums differ from the chunk that is.
void report_replicas(const RankMerge& merge,
                     const std::function<SourcePtr(const DcpItem&, const DcpItem::Chunk&)>& open,
                     Document& document);

}  // namespace ferry::detail

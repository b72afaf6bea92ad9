// Reads the `.metadata` pickle of a torch.distributed.checkpoint folder, without building any of its classes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "io/source.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

/// Describes one key of the flattened state dict.
struct DcpItem {
  using Step = std::variant<std::string, std::int64_t>;

  /// A chunk is a byte range of a shard file that holds the whole output of one torch.save.
  struct Chunk {
    std::vector<std::int64_t> offsets{};
    std::vector<std::int64_t> sizes{};
    std::string file{};
    std::uint64_t start = 0;
    std::uint64_t length = 0;
  };

  std::string key;
  std::vector<Step> path{};  ///< The path before flattening. It is never empty.
  /// This is nullopt for a value that is not a tensor. Such a value has one chunk.
  std::optional<DType> dtype{};
  std::vector<std::int64_t> shape{};
  std::vector<Chunk> chunks{};  ///< Empty chunks and replicas are left out.
};

[[nodiscard]] std::vector<DcpItem> read_dcp_metadata(const Source& source);

}  // namespace ferry::detail

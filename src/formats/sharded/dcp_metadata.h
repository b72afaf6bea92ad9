// The `.metadata` pickle of a torch.distributed.checkpoint folder, read without building any of its classes.
#pragma once

#include <cstdint>
#include <optional>
#include <string>
#include <variant>
#include <vector>

#include "io/source.h"
#include "tensorferry/dtype.h"

namespace ferry::detail {

/// One key of the flattened state dict.
struct DcpItem {
  using Step = std::variant<std::string, std::int64_t>;

  /// A range of a shard file that holds one whole torch.save.
  struct Chunk {
    std::vector<std::int64_t> offsets{};
    std::vector<std::int64_t> sizes{};
    std::string file{};
    std::uint64_t start = 0;
    std::uint64_t length = 0;
  };

  std::string key;
  std::vector<Step> path{};      ///< Where it was before flattening. Never empty.
  std::optional<DType> dtype{};  ///< None for a value that is no tensor, which has one chunk.
  std::vector<std::int64_t> shape{};
  std::vector<Chunk> chunks{};  ///< Without empty ones and replicas.
};

[[nodiscard]] std::vector<DcpItem> read_dcp_metadata(const Source& source);

}  // namespace ferry::detail

// Works out which elements of a tensor one rank holds, and where they lie among the tensor's row-major bytes.
#pragma once

#include <cstddef>
#include <cstdint>
#include <span>
#include <vector>

namespace ferry::detail {

/// Says what one dimension of a device mesh does with a tensor, as a DTensor's placement does.
struct MeshPlacement {
  std::int64_t dim = -1;  ///< It cuts this dimension as `torch.chunk` does. With -1 it replicates the tensor.
  std::int64_t ranks = 1;
  std::int64_t coordinate = 0;  ///< This rank's position among those `ranks`.
  /// The dimension is first cut into this many pieces, and the rank gets its chunk of each.
  std::int64_t split_factor = 1;
};

/// A shard's own bytes are its elements in row-major order. They keep that order in the whole tensor.
class Shard {
 public:
  /// A run is a range of the shard's bytes that is contiguous in the whole tensor too.
  struct Run {
    std::uint64_t offset;  ///< Where it starts in the whole tensor.
    std::uint64_t size;
  };

  /// Throws ErrorKind::argument for a placement that names no dimension or no rank.
  Shard(std::span<const std::int64_t> whole_shape, std::size_t item_size,
        std::span<const MeshPlacement> placements);

  [[nodiscard]] const std::vector<std::int64_t>& shape() const { return shape_; }
  [[nodiscard]] std::uint64_t size() const { return size_; }
  [[nodiscard]] std::uint64_t whole_size() const { return whole_size_; }

  /// The tensor is cut into count() shards, of which this is number index().
  [[nodiscard]] std::uint64_t count() const { return shards_.count; }
  [[nodiscard]] std::uint64_t index() const { return shards_.index; }

  /// replicas() ranks hold this shard, of which this is number replica().
  [[nodiscard]] std::uint64_t replicas() const { return replicas_.count; }
  [[nodiscard]] std::uint64_t replica() const { return replicas_.index; }

  /// Returns the run that starts at byte `at` of the shard, and ends at `end` or before.
  [[nodiscard]] Run run_at(std::uint64_t at, std::uint64_t end) const;

  /// An interval is a range of the indices of one dimension.
  struct Interval {
    std::uint64_t start;
    std::uint64_t length;
    std::uint64_t before;  ///< The dimension's earlier intervals hold this many indices.
  };

 private:
  struct Dimension {
    std::vector<Interval> intervals;
    std::uint64_t stride;  ///< The bytes from one index to the next, in the whole tensor.
  };
  struct Position {
    std::uint64_t count = 1;
    std::uint64_t index = 0;
  };

  std::vector<std::int64_t> shape_;
  std::vector<Dimension> dimensions_;  ///< It ends with the last dimension that is cut.
  std::uint64_t size_;
  std::uint64_t whole_size_;
  Position shards_;
  Position replicas_;
};

}  // namespace ferry::detail

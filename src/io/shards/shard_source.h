// Reads one rank's shard out of a tensor's row-major bytes.
#pragma once

#include <atomic>
#include <cstdint>

#include "io/blob.h"
#include "io/shards/shard.h"

namespace ferry::detail {

class ShardSource final : public Source {
 public:
  /// `whole` must be located. With `sums_terms`, the source adds up the checksum terms of what it reads.
  ShardSource(Blob whole, Shard shard, bool sums_terms);

  void read(std::uint64_t offset, std::span<std::byte> out) const override;

  /// Returns the shard's term of the checksum of `whole`, once each of its bytes has been read once.
  [[nodiscard]] std::uint32_t term() const { return term_; }

 private:
  Blob whole_;
  Shard shard_;
  bool sums_terms_;
  mutable std::atomic<std::uint32_t> term_ = 0;
};

}  // namespace ferry::detail

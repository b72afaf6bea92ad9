// Finds the CRC-32 of a record of which each rank sees only some bytes.
//
// The checksum is linear. If a piece's own checksum is multiplied by x to the power of the number of bits
// that follow the piece, the result is its "term", and the XOR of the terms of all pieces is the record's
// checksum. So a rank reduces its pieces to one term, however they interleave with those of other ranks.
#pragma once

#include <cstddef>
#include <cstdint>
#include <functional>
#include <optional>
#include <span>
#include <string>
#include <string_view>

namespace ferry::detail {

/// Adds up the terms of pieces that come in the record's order.
class CrcTerm {
 public:
  void add(std::uint64_t offset, std::span<const std::byte> piece);
  [[nodiscard]] std::uint32_t within(std::uint64_t record_size) const;

 private:
  std::uint32_t sum_ = 0;  ///< The term within a record that ends at `end_`.
  std::uint64_t end_ = 0;
  // The pieces of a shard are evenly spaced, so the last power usually serves again.
  std::uint64_t distance_ = 0;
  std::uint32_t power_ = 0;
};

/// Names one pass over a record, which the ranks of one replica make together.
struct CrcPass {
  std::uint32_t record;
  std::uint32_t replica;

  auto operator<=>(const CrcPass&) const = default;
};

/// Appends a term that covers `size` bytes to the report that one rank sends.
void report_term(std::string& report, CrcPass pass, std::uint32_t term, std::uint64_t size);

/// Calls `done` once for each pass in the ranks' reports, with its checksum, or with nothing if its terms do
/// not cover exactly the record's size.
void combine_terms(std::span<const std::string_view> reports,
                   const std::function<std::uint64_t(std::uint32_t record)>& size_of,
                   const std::function<void(CrcPass, std::optional<std::uint32_t>)>& done);

}  // namespace ferry::detail

// A blob describes the bytes of one storage: where they lie, their checksum, and how to convert them.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <optional>
#include <span>
#include <string>

#include "io/source.h"

namespace ferry::detail {

/// Converts elements one by one, as a byte swap or a cast does. A unit is the size of one element in bytes,
/// which is a power of two and at most 16. Several threads may call a filter at once.
class Filter {
 public:
  Filter(std::size_t in_unit, std::size_t out_unit) : in_unit_(in_unit), out_unit_(out_unit) {}
  Filter(const Filter&) = delete;
  Filter& operator=(const Filter&) = delete;
  virtual ~Filter() = default;

  [[nodiscard]] std::size_t in_unit() const { return in_unit_; }
  [[nodiscard]] std::size_t out_unit() const { return out_unit_; }

  /// Converts `count` units. `in` and `out` must not overlap, and may have any alignment.
  virtual void apply(const std::byte* in, std::byte* out, std::size_t count) const = 0;

 private:
  std::size_t in_unit_;
  std::size_t out_unit_;
};

using FilterPtr = std::shared_ptr<const Filter>;

/// A header that precedes the data and says where it starts, like a zip record's local header. It is
/// read only when the data is, so that listing a file does not touch every record.
struct Framing {
  std::size_t header_size;
  /// Returns the distance from the header's start to the data, or nothing if `header` is not such a header.
  std::optional<std::uint64_t> (*data_offset)(std::span<const std::byte> header);
};

struct Blob {
  SourcePtr source{};  ///< It may be null if there are no bytes.
  std::uint64_t offset = 0;
  std::uint64_t stored_size = 0;       ///< The size before the filter, a multiple of its in_unit.
  std::optional<std::uint32_t> crc{};  ///< The CRC-32 of the stored bytes, if the file records one.
  FilterPtr filter{};
  const Framing* framing = nullptr;  ///< If this is set, the blob is "framed": `offset` is its header's.
  /// If the file's directory proves where a framed blob's data starts, this is its distance from the header.
  std::uint32_t known_distance = 0;

  /// Returns the size after the filter.
  [[nodiscard]] std::uint64_t size() const {
    return filter ? stored_size / filter->in_unit() * filter->out_unit() : stored_size;
  }
};

/// Returns a blob of all the bytes of `source`.
[[nodiscard]] inline Blob whole_blob(const SourcePtr& source) {
  return {.source = source, .stored_size = source->size()};
}

/// Reads the headers of framed blobs, merging nearby reads, and points each blob at its data. The blobs are
/// then "located". Throws ErrorKind::damaged for a bad header or for data that would pass the end of its
/// source.
void locate(std::span<Blob> blobs);

/// Reads any range of the filtered bytes of a located blob. It does not verify the checksum.
void read_range(const Blob& blob, std::uint64_t offset, std::span<std::byte> out);

}  // namespace ferry::detail

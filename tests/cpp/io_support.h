// What the tests of the I/O layer share.
#pragma once

#include <gtest/gtest.h>
#include <zlib.h>

#include <atomic>
#include <cstring>
#include <functional>
#include <random>
#include <string>

#include "io/blob.h"
#include "io/buffer.h"
#include "tensorferry/error.h"

namespace ferry::detail::io_test {

using Access = Source::Access;

inline std::span<std::byte> writable(std::string& bytes) { return std::as_writable_bytes(std::span(bytes)); }

inline std::string noise(std::size_t size, std::uint64_t seed = 1) {
  std::mt19937_64 random(seed);
  std::string bytes(round_up(size, 8), '\0');
  for (std::size_t i = 0; i < size; i += 8) {
    const std::uint64_t word = random();
    std::memcpy(&bytes[i], &word, 8);
  }
  bytes.resize(size);
  return bytes;
}

inline std::uint32_t zlib_crc(std::string_view bytes) {
  return static_cast<std::uint32_t>(crc32_z(0, reinterpret_cast<const Bytef*>(bytes.data()), bytes.size()));
}

inline std::string deflated(const std::string& bytes) {
  uLongf size = compressBound(bytes.size());
  std::string out(size, '\0');
  compress2(reinterpret_cast<Bytef*>(out.data()), &size, reinterpret_cast<const Bytef*>(bytes.data()),
            bytes.size(), 1);
  return out.substr(2, size - 6);  // Without zlib's header and trailer.
}

inline std::string filtered(const FilterPtr& filter, std::string stored) {
  if (!filter) return stored;
  const std::size_t count = stored.size() / filter->in_unit();
  std::string out(count * filter->out_unit(), '\0');
  filter->apply(writable(stored).data(), writable(out).data(), count);
  return out;
}

inline Blob blob_of(const std::string& bytes) {
  return {.source = memory_source("test.pt", bytes), .stored_size = bytes.size(), .crc = zlib_crc(bytes)};
}

/// The letter H, then one byte that gives the distance to the data.
inline constexpr Framing kFraming{2, [](std::span<const std::byte> header) -> std::optional<std::uint64_t> {
                                    if (header[0] != std::byte{'H'}) return std::nullopt;
                                    return static_cast<std::uint64_t>(header[1]);
                                  }};

/// Records how it is read.
class Probe final : public Source {
 public:
  explicit Probe(std::string bytes, Access access = Access::random)
      : Source("probe.pt", bytes.size(), access), bytes_(std::move(bytes)) {}

  void read(std::uint64_t offset, std::span<std::byte> out) const override {
    if (before_read) before_read(offset);
    ++requests;
    bytes_read += out.size();
    const std::uint64_t position = position_.exchange(offset + out.size());
    if (offset < position) ++rewinds;
    traversed += offset + out.size() - (offset < position ? 0 : position);
    ASSERT_LE(offset + out.size(), size());
    std::memcpy(out.data(), bytes_.data() + offset, out.size());
  }

  std::function<void(std::uint64_t)> before_read;
  mutable std::atomic<std::uint64_t> requests = 0;
  mutable std::atomic<std::uint64_t> bytes_read = 0;
  mutable std::atomic<std::uint64_t> rewinds = 0;
  mutable std::atomic<std::uint64_t> traversed = 0;  ///< What a stream would have had to produce.

 private:
  std::string bytes_;
  mutable std::atomic<std::uint64_t> position_ = 0;
};

inline testing::AssertionResult fails_with(ErrorKind kind, std::string_view words,
                                           const std::function<void()>& action) {
  try {
    action();
  } catch (const Error& error) {
    if (error.kind() == kind && std::string_view(error.what()).find(words) != std::string_view::npos) {
      return testing::AssertionSuccess();
    }
    return testing::AssertionFailure() << "another error: " << error.what();
  }
  return testing::AssertionFailure() << "no error";
}

}  // namespace ferry::detail::io_test

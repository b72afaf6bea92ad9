#include "io/stream_writer.h"

#include <algorithm>
#include <cstring>
#include <utility>

namespace ferry::detail {
namespace {

constexpr std::size_t kStreamBlock = std::size_t{4} << 20U;

}  // namespace

StreamWriter::StreamWriter(std::unique_ptr<Sink> sink) : sink_(std::move(sink)), block_(kStreamBlock) {}

std::span<std::byte> StreamWriter::claim(std::uint64_t size) {
  if (filled_ == kStreamBlock) {
    sink_->write(offset_, {block_.data(), filled_});
    offset_ += std::exchange(filled_, 0);
  }
  const std::span room(block_.data() + filled_, std::min<std::uint64_t>(size, kStreamBlock - filled_));
  filled_ += room.size();
  return room;
}

void StreamWriter::write(std::span<const std::byte> bytes) {
  while (!bytes.empty()) {
    const std::span<std::byte> room = claim(bytes.size());
    std::memcpy(room.data(), bytes.data(), room.size());
    bytes = bytes.subspan(room.size());
  }
}

void StreamWriter::skip(std::uint64_t size) {
  while (size > 0) {
    const std::span<std::byte> room = claim(size);
    size -= room.size();
    // The last block is always written, since that gives the file its size.
    if (room.size() == kStreamBlock && size > 0 && !sink_->sequential())
      offset_ += std::exchange(filled_, 0);
    else
      std::memset(room.data(), 0, room.size());
  }
}

void StreamWriter::commit() {
  if (filled_ > 0) sink_->write(offset_, {block_.data(), filled_});
  sink_->commit();
}

}  // namespace ferry::detail

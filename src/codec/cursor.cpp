#include "codec/cursor.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"

namespace ferry::detail {
namespace {

// The read-ahead grows while reading is sequential, and starts small again after a skip over tensor data.
constexpr std::uint64_t kFirstRead = 512;
constexpr std::uint64_t kLargestRead = 1U << 20U;

}  // namespace

Cursor::Cursor(const Source& source, std::string file)
    : source_(source), file_(std::move(file)), read_ahead_(kFirstRead) {
  if (source.memory() == nullptr) return;
  window_ = {reinterpret_cast<const char*>(source.memory()), source.size()};
  window_end_ = source.size();
}

void Cursor::require(std::uint64_t count) const {
  if (count <= remaining()) return;
  fail_truncated(file_, text("it ends after {}, at least {} too soon", counted(source_.size(), "byte"),
                             human_size(count - remaining())));
}

void Cursor::refill(std::uint64_t count) {
  require(count);
  const std::uint64_t start = position();
  const std::size_t kept = window_.size();
  std::string next(window_);
  next.resize(std::min(std::max(count, read_ahead_), remaining()));
  source_.read(window_end_, std::as_writable_bytes(std::span(next)).subspan(kept));
  buffer_ = std::move(next);
  window_ = buffer_;
  window_end_ = start + buffer_.size();
  read_ahead_ = std::min(read_ahead_ * 4, kLargestRead);
}

std::string_view Cursor::take_line(std::uint64_t longest) {
  for (;;) {
    const std::size_t length = window_.substr(0, longest + 1).find('\n');
    if (length != std::string_view::npos) return take(length + 1).substr(0, length);
    if (window_.size() > longest) fail_damaged(file_, text("the line at byte {} does not end", position()));
    refill(std::max<std::uint64_t>(std::min<std::uint64_t>(window_.size() * 2, remaining()),
                                   window_.size() + 1));
  }
}

void Cursor::skip(std::uint64_t count) {
  require(count);
  if (count <= window_.size()) {
    window_.remove_prefix(count);
    return;
  }
  if (count > read_ahead_) read_ahead_ = kFirstRead;
  window_end_ = position() + count;
  window_ = {};
}

}  // namespace ferry::detail

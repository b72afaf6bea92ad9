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
  unread_ = {reinterpret_cast<const char*>(source.memory()), source.size()};
  unread_end_ = source.size();
}

void Cursor::require(std::uint64_t count) const {
  if (count <= remaining()) return;
  fail_truncated(file_, text("it ends after {}, at least {} too soon", counted(source_.size(), "byte"),
                             human_size(count - remaining())));
}

void Cursor::refill(std::uint64_t count) {
  require(count);
  const std::uint64_t start = position();
  const std::size_t kept = unread_.size();
  std::string next(unread_);
  next.resize(std::min(std::max(count, read_ahead_), remaining()));
  source_.read(unread_end_, std::as_writable_bytes(std::span(next)).subspan(kept));
  buffer_ = std::move(next);
  unread_ = buffer_;
  unread_end_ = start + buffer_.size();
  read_ahead_ = std::min(read_ahead_ * 4, kLargestRead);
}

std::string_view Cursor::take_line(std::uint64_t longest) {
  for (;;) {
    const std::size_t length = unread_.substr(0, longest + 1).find('\n');
    if (length != std::string_view::npos) return take(length + 1).substr(0, length);
    if (unread_.size() > longest) fail_damaged(file_, text("the line at byte {} does not end", position()));
    refill(std::max<std::uint64_t>(std::min<std::uint64_t>(unread_.size() * 2, remaining()),
                                   unread_.size() + 1));
  }
}

void Cursor::skip(std::uint64_t count) {
  require(count);
  if (count <= unread_.size()) {
    unread_.remove_prefix(count);
    return;
  }
  // Over a network, reading ahead through tensor data would fetch what nobody may want.
  const bool is_wasteful = source_.access() == Source::Access::bulk && count > 10 * kFirstRead;
  if (count > read_ahead_ || is_wasteful) read_ahead_ = kFirstRead;
  unread_end_ = position() + count;
  unread_ = {};
}

}  // namespace ferry::detail

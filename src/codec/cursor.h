// Reads a Source from front to back through a buffer, for formats that do not say how long their parts are.
#pragma once

#include <cstdint>
#include <string>
#include <string_view>

#include "io/source.h"

namespace ferry::detail {

/// A returned view is valid until the next call. Reading past the end throws "FILE is truncated".
class Cursor {
 public:
  /// `file` is the name that error messages use.
  Cursor(const Source& source, std::string file);

  [[nodiscard]] const Source& source() const { return source_; }
  [[nodiscard]] const std::string& file() const { return file_; }
  [[nodiscard]] std::uint64_t position() const { return unread_end_ - unread_.size(); }
  [[nodiscard]] std::uint64_t remaining() const { return source_.size() - position(); }

  std::string_view take(std::uint64_t count) {
    if (count > unread_.size()) refill(count);
    const std::string_view bytes(unread_.data(), count);
    unread_.remove_prefix(count);
    return bytes;
  }

  /// Returns what take() would, but does not move on.
  std::string_view peek(std::uint64_t count) {
    if (count > unread_.size()) refill(count);
    return unread_.substr(0, count);
  }

  /// Returns the bytes that can be taken without reading the source.
  [[nodiscard]] std::string_view buffered() const { return unread_; }

  /// Returns the next line without its newline. Throws if the line has more than `longest` bytes.
  std::string_view take_line(std::uint64_t longest);

  void skip(std::uint64_t count);

 private:
  void require(std::uint64_t count) const;
  void refill(std::uint64_t count);

  const Source& source_;
  std::string file_;
  std::string buffer_;
  std::string_view unread_;  ///< The bytes that are buffered but not yet consumed.
  std::uint64_t unread_end_ = 0;
  std::uint64_t read_ahead_;
};

}  // namespace ferry::detail

#include "codec/tar_reader.h"

#include <algorithm>
#include <charconv>
#include <optional>
#include <utility>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/cursor.h"

namespace ferry::detail {
namespace {

constexpr std::size_t kTarBlock = 512;
constexpr std::uint64_t kLargestExtension = 1U << 20U;
constexpr std::size_t kLongestTarName = 4096;

/// Each is the position and the length of a field of the header.
struct TarField {
  std::size_t at;
  std::size_t size;

  [[nodiscard]] std::string_view of(std::string_view header) const { return header.substr(at, size); }
};
constexpr TarField kTarName{0, 100};
constexpr TarField kTarSize{124, 12};
constexpr TarField kTarChecksum{148, 8};
constexpr TarField kTarType{156, 1};
constexpr TarField kTarMagic{257, 6};
constexpr TarField kTarPrefix{345, 155};

std::string_view up_to_nul(std::string_view field) { return field.substr(0, field.find('\0')); }

std::optional<std::uint64_t> whole_number(std::string_view digits, int base) {
  std::uint64_t value = 0;
  const auto [end, error] = std::from_chars(digits.data(), digits.data() + digits.size(), value, base);
  return error == std::errc() && end == digits.data() + digits.size() ? std::optional(value) : std::nullopt;
}

/// A number is octal text or, from 8 GiB on, big-endian bytes after a marker.
std::optional<std::uint64_t> header_number(std::string_view field) {
  if (field.starts_with(std::string_view("\x80\0\0\0", 4))) {
    std::uint64_t value = 0;
    for (const char byte : field.substr(4)) value = value << 8U | static_cast<unsigned char>(byte);
    return value;
  }
  field = up_to_nul(field);
  field.remove_prefix(std::min(field.find_first_not_of(' '), field.size()));
  return field.empty() ? 0 : whole_number(field.substr(0, field.find(' ')), 8);
}

std::uint64_t header_checksum(std::string_view header) {
  std::uint64_t sum = 0;
  for (std::size_t i = 0; i < header.size(); ++i)
    sum += static_cast<unsigned char>(i - kTarChecksum.at < kTarChecksum.size ? ' ' : header[i]);
  return sum;
}

std::string with_size(std::string header, std::uint64_t size) {
  constexpr std::uint64_t kLargestOctal = (8ULL << 30U) - 1;
  std::string field = text("{:011o}", size) + '\0';
  if (size > kLargestOctal) {
    field.assign("\x80\0\0\0", 4);
    for (unsigned shift = 64; shift > 0;) field += static_cast<char>(size >> (shift -= 8));
  }
  header.replace(kTarSize.at, kTarSize.size, field);
  return header.replace(kTarChecksum.at, kTarChecksum.size, text("{:06o}{} ", header_checksum(header), '\0'));
}

/// Holds what extension records say about the entry that follows them.
struct Overrides {
  std::optional<std::string> name{};
  std::optional<std::uint64_t> size{};
  std::optional<std::uint64_t> start{};
  bool is_sparse = false;

  /// Each pax record is "LENGTH KEY=VALUE\n". Returns false if one is malformed.
  bool take_pax(std::string_view records) {
    while (!records.empty()) {
      const std::size_t space = records.find(' ');
      const std::optional<std::uint64_t> length = whole_number(records.substr(0, space), 10);
      if (space == std::string_view::npos || !length || *length > records.size() || *length < space + 2)
        return false;
      const std::string_view record = records.substr(space + 1, *length - space - 2);
      if (record.starts_with("path=")) name = record.substr(5);
      if (record.starts_with("size=")) size = whole_number(record.substr(5), 10);
      is_sparse = is_sparse || record.starts_with("GNU.sparse.");
      records.remove_prefix(*length);
    }
    return true;
  }
};

std::string header_name(std::string_view header) {
  // GNU tar has a space in its magic, and other data in place of the prefix.
  const std::string_view prefix = kTarMagic.of(header).back() == '\0' ? up_to_nul(kTarPrefix.of(header)) : "";
  return text("{}{}{}", prefix, prefix.empty() ? "" : "/", up_to_nul(kTarName.of(header)));
}

}  // namespace

bool looks_like_tar(std::string_view head) {
  return head.size() >= kTarMagic.at + kTarMagic.size && kTarMagic.of(head).starts_with("ustar");
}

std::vector<TarEntry> list_tar(const Source& source) {
  Cursor cursor(source, source.name());
  std::vector<TarEntry> entries;
  Overrides next;
  for (std::uint64_t headers = 0;; ++headers) {
    const std::uint64_t start = cursor.position();
    const std::string header(cursor.take(kTarBlock));
    if (header.find_first_not_of('\0') == std::string::npos) return entries;
    if (entries.size() >= kMaxMembers || headers >= 4 * kMaxMembers)
      fail_limit(source.name(), text("it has more than {}", counted(kMaxMembers, "file")));
    const auto malformed = [&] {
      fail_damaged(source.name(), text("its tar header at byte {} is wrong", start));
    };
    const std::optional<std::uint64_t> recorded = header_number(kTarSize.of(header));
    if (!recorded || header_number(kTarChecksum.of(header)) != header_checksum(header)) malformed();
    std::uint64_t size = recorded.value_or(0);
    const char type = kTarType.of(header).front();
    if (type == 'x' || type == 'L') {
      if (size > kLargestExtension) fail_limit(source.name(), "one of its tar headers is overlong");
      const std::string_view extension = cursor.take(size);
      next.start = next.start.value_or(start);
      if (type == 'L') next.name = up_to_nul(extension);
      if (type == 'x' && !next.take_pax(extension)) malformed();
    } else if (type == 'g' || type == 'K') {
      cursor.skip(size);
    } else {
      const Overrides own = std::exchange(next, {});
      const bool is_link = type == '1' || type == '2';
      size = is_link || type == '5' ? 0 : own.size.value_or(size);
      TarEntry entry{own.name.value_or(header_name(header)), own.start.value_or(start), cursor.position(),
                     size, (type == '0' || type == '\0' || type == '7') && !own.is_sparse};
      if (entry.name.size() > kLongestTarName)
        fail_limit(source.name(), "one of its files has an overlong name");
      // An old GNU sparse file may have further blocks of its map, each with a flag for yet another.
      for (bool more = type == 'S' && header[482] != '\0'; more;) more = cursor.take(kTarBlock)[504] != '\0';
      cursor.skip(size);
      if (type != '5' && !entry.name.ends_with('/')) entries.push_back(std::move(entry));
    }
    cursor.skip(tar_padding(size));
  }
}

// An extension record may hold the old size, so all that is kept of those records is the name.
std::string resized_tar_header(const Source& source, const TarEntry& entry, std::uint64_t size) {
  const std::string header = read_string(source, entry.offset - kTarBlock, kTarBlock);
  if (header_name(header) == entry.name) return with_size(header, size);
  std::string extension = header;
  extension[kTarType.at] = 'L';
  const std::string name = entry.name + '\0';
  return with_size(extension, name.size()) + name + std::string(tar_padding(name.size()), '\0') +
         with_size(header, size);
}

std::uint64_t tar_padding(std::uint64_t size) { return (0 - size) % kTarBlock; }

}  // namespace ferry::detail

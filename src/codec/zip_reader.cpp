#include "codec/zip_reader.h"

#include <algorithm>
#include <utility>

#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "codec/zip_format.h"
#include "io/sources/inflate.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {
namespace {

/// Deflate cannot compress by a higher ratio than this.
constexpr std::uint64_t kHighestRatio = 1032;

template <typename T>
T field(std::string_view bytes, std::size_t offset) {
  return load_le<T>(bytes.data() + offset);
}

// The data offset must come from the lengths in the local header, because PyTorch adds padding there that the
// central directory does not show.
std::optional<std::uint64_t> data_offset(std::span<const std::byte> header) {
  if (load_le<std::uint32_t>(header.data()) != zip::kLocalHeader) return std::nullopt;
  return zip::kLocalHeaderSize + load_le<std::uint16_t>(&header[26]) + load_le<std::uint16_t>(&header[28]);
}

constexpr Framing kLocalHeaderFraming{zip::kLocalHeaderSize, data_offset};

/// PyTorch leaves the field at zero when checksums are turned off, and for the data that `skip_data` omits.
bool lacks_checksum(const ZipEntry& entry) { return entry.crc == 0 && entry.size > 0; }

/// Returns the position of the end record in the tail of a file, or npos.
std::size_t find_end_record(std::string_view tail) {
  if (tail.size() < zip::kEndSize) return std::string_view::npos;
  for (std::size_t at = tail.size() - zip::kEndSize + 1; at-- > 0;) {
    if (field<std::uint32_t>(tail, at) == zip::kEnd &&
        at + zip::kEndSize + field<std::uint16_t>(tail, at + 20) <= tail.size()) {
      return at;
    }
  }
  return std::string_view::npos;
}

/// Replaces the entry's overflowed fields from its zip64 field. Returns false if that field is too short or
/// absent.
bool apply_zip64(std::string_view extra, ZipEntry& entry) {
  std::string_view wide;
  while (extra.size() >= 4 && wide.empty()) {
    const std::string_view body = extra.substr(4, field<std::uint16_t>(extra, 2));
    if (field<std::uint16_t>(extra, 0) == zip::kZip64Field) wide = body;
    extra.remove_prefix(4 + body.size());
  }
  for (std::uint64_t* value : {&entry.size, &entry.stored_size, &entry.header_offset}) {
    if (*value != zip::kInZip64Field) continue;
    if (wide.size() < sizeof *value) return false;
    *value = field<std::uint64_t>(wide, 0);
    wide.remove_prefix(sizeof *value);
  }
  return true;
}

/// Returns the distance from a record's header to its data, if the record ends at `end` and is laid out in
/// one of two ways that leave no doubt. Otherwise it returns 0.
std::uint32_t distance_to_data(const ZipEntry& entry, std::uint64_t end) {
  constexpr std::uint64_t kAlignment = 64;
  if (end < entry.header_offset + entry.stored_size) return 0;
  const std::uint64_t besides = end - entry.header_offset - entry.stored_size;
  const std::uint64_t bare = zip::kLocalHeaderSize + entry.name.size();
  if (besides == bare) return static_cast<std::uint32_t>(bare);
  // PyTorch pads the header up to the next aligned offset, and a descriptor follows any data.
  const bool is_wide = std::max(entry.size, entry.header_offset) >= zip::kInZip64Field;
  const std::uint64_t least_descriptor = (entry.flags & zip::kDescriptorFlag) != 0 ? 16 : 0;
  for (const std::uint64_t descriptor : {least_descriptor, least_descriptor + (is_wide ? 8 : 0)}) {
    const std::uint64_t distance = besides - descriptor;
    if (distance >= bare + 4 && distance < bare + 4 + kAlignment + (is_wide ? 28 : 0) &&
        (entry.header_offset + distance) % kAlignment == 0)
      return static_cast<std::uint32_t>(distance);
  }
  return 0;
}

/// Works out where the data lies from where the next record starts, which spares a request for each header.
/// One record could fit by chance, so it has to work for all.
void infer_distances(std::vector<ZipEntry>& entries, std::uint64_t directory) {
  for (std::size_t i = 0; i < entries.size(); ++i) {
    entries[i].known_distance =
        distance_to_data(entries[i], i + 1 < entries.size() ? entries[i + 1].header_offset : directory);
  }
  if (std::ranges::all_of(entries, &ZipEntry::known_distance)) return;
  for (ZipEntry& entry : entries) entry.known_distance = 0;
}

}  // namespace

ZipReader::ZipReader(SourcePtr source) : source_(std::move(source)) {
  Directory directory = find_directory(source_->size());
  while (directory.leading_bytes > 0) directory = find_directory(directory.leading_bytes);
  if (directory.count > kMaxZipRecords || directory.size > kMaxZipDirectoryBytes) {
    fail_limit(source_->name(), text("its zip directory has more than {} or {}",
                                     counted(kMaxZipRecords, "record"), human_size(kMaxZipDirectoryBytes)));
  }
  directory_ = read_string(*source_, directory.offset, directory.size);
  entries_.reserve(directory.size / zip::kCentralHeaderSize / 2);
  // Tools without zip64 let the count wrap, so the directory's size decides where it ends.
  std::uint64_t count = 0;
  for (std::size_t position = 0; position < directory_.size(); ++count) {
    const ZipEntry entry = take_entry(position);
    has_checksums_ = has_checksums_ && !lacks_checksum(entry);
    if (!entry.name.ends_with('/') || entry.size != 0) entries_.push_back(entry);
  }
  if (count < directory.count) damaged("its zip directory is shorter than it says");
  check_sizes();
  if (source_->access() == Source::Access::bulk) infer_distances(entries_, directory.offset);
}

void ZipReader::damaged(std::string_view detail) const { fail_damaged(source_->name(), detail); }

ZipReader::Directory ZipReader::find_directory(std::uint64_t length) {
  std::string tail;
  std::size_t at = std::string::npos;
  constexpr std::size_t kZip64Records = zip::kEnd64Size + zip::kEnd64LocatorSize;
  // The end record is last unless the archive has a comment, of at most 64 KiB.
  for (const std::uint64_t wanted : {std::uint64_t{512}, std::uint64_t{66} << 10U}) {
    const std::uint64_t size = std::min(wanted, length);
    tail = read_string(*source_, length - size, size);
    at = find_end_record(tail);
    if (at != std::string::npos && at >= kZip64Records) break;
  }
  if (at == std::string::npos && length < source_->size()) damaged("its zip directory is not where it says");
  if (at == std::string::npos) {
    fail_truncated(source_->name(), text("it starts as a zip file, but ends after {} with no zip directory",
                                         human_size(length)));
  }
  end_ = length - tail.size() + at + zip::kEndSize + field<std::uint16_t>(tail, at + 20);
  Directory directory{field<std::uint16_t>(tail, at + 10), field<std::uint32_t>(tail, at + 12),
                      field<std::uint32_t>(tail, at + 16)};
  if (at >= kZip64Records && field<std::uint32_t>(tail, at - zip::kEnd64LocatorSize) == zip::kEnd64Locator) {
    at -= kZip64Records;
    if (field<std::uint32_t>(tail, at) != zip::kEnd64) damaged("its zip64 end record is missing");
    directory = {field<std::uint64_t>(tail, at + 32), field<std::uint64_t>(tail, at + 40),
                 field<std::uint64_t>(tail, at + 48)};
  }
  const std::uint64_t end = length - tail.size() + at;
  if (directory.size > end || directory.offset > end - directory.size) {
    damaged("its zip directory lies beyond its end, so part of its middle is missing");
  }
  directory.leading_bytes = end - directory.size - directory.offset;
  return directory;
}

ZipEntry ZipReader::take_entry(std::size_t& position) {
  const std::string_view rest = std::string_view(directory_).substr(position);
  if (rest.size() < zip::kCentralHeaderSize || field<std::uint32_t>(rest, 0) != zip::kCentralHeader) {
    damaged("its zip directory is malformed");
  }
  const std::size_t name_size = field<std::uint16_t>(rest, 28);
  const std::size_t extra_size = field<std::uint16_t>(rest, 30);
  const std::size_t size = zip::kCentralHeaderSize + name_size + extra_size + field<std::uint16_t>(rest, 32);
  if (size > rest.size()) damaged("its zip directory is malformed");

  // Some Windows tools write backslashes.
  std::ranges::replace(std::span(directory_).subspan(position + zip::kCentralHeaderSize, name_size), '\\',
                       '/');
  ZipEntry entry{.name = rest.substr(zip::kCentralHeaderSize, name_size),
                 .header_offset = field<std::uint32_t>(rest, 42),
                 .stored_size = field<std::uint32_t>(rest, 20),
                 .size = field<std::uint32_t>(rest, 24),
                 .crc = field<std::uint32_t>(rest, 16),
                 .method = field<std::uint16_t>(rest, 10),
                 .flags = field<std::uint16_t>(rest, 8)};
  if (!apply_zip64(rest.substr(zip::kCentralHeaderSize + name_size, extra_size), entry)) {
    damaged(text("its record {} lacks its 64-bit sizes", escaped(entry.name)));
  }
  if (entry.header_offset > end_ || entry.stored_size > end_ - entry.header_offset) {
    damaged(text("its record {} lies beyond its end", escaped(entry.name)));
  }

  position += size;
  return entry;
}

/// Checks that the file could really hold each declared size, because that much memory is allocated later.
void ZipReader::check_sizes() const {
  std::uint64_t stored = 0;
  std::uint64_t inflated = 0;
  for (const ZipEntry& entry : entries_) {
    if ((stored += entry.stored_size) > source_->size()) damaged("its zip records overlap");
    if ((entry.flags & zip::kEncryptedFlag) != 0) {
      fail(ErrorKind::format, text("{} is an encrypted zip file.", source_->name()),
           "Unzip it with its password, and use the checkpoint inside.");
    }
    if ((entry.method == zip::kStored && entry.size != entry.stored_size) ||
        (entry.method == zip::kDeflated && entry.size / kHighestRatio > entry.stored_size)) {
      damaged(text("the sizes of its record {} disagree", escaped(entry.name)));
    }
    if (entry.method == zip::kDeflated && (inflated += entry.size) > kMaxInflatedBytes) {
      fail_limit(source_->name(), text("it would inflate to more than {}", human_size(kMaxInflatedBytes)));
    }
  }
}

Blob ZipReader::blob(const ZipEntry& entry) const {
  Blob blob{.source = source_,
            .offset = entry.header_offset,
            .stored_size = entry.stored_size,
            .framing = &kLocalHeaderFraming,
            .known_distance = entry.known_distance};
  if (entry.method == zip::kDeflated) {
    blob = {.source = inflate_source(blob, entry.size), .stored_size = entry.size};
  } else if (entry.method != zip::kStored) {
    fail(ErrorKind::format,
         text("{} compresses {} with zip method {}, which PyTorch cannot read either.", source_->name(),
              escaped(entry.name), entry.method),
         "Unzip it, and zip the folder again with `zip -0 -r`.");
  }
  if (!lacks_checksum(entry)) blob.crc = entry.crc;
  return blob;
}

std::string ZipReader::read(const ZipEntry& entry, std::uint64_t limit) const {
  const Blob record = blob(entry);
  if (entry.size > limit) {
    fail_limit(source_->name(),
               text("its record {} is larger than {}", escaped(entry.name), human_size(limit)));
  }
  std::string bytes(entry.size, '\0');
  auto* const destination = reinterpret_cast<std::byte*>(bytes.data());
  for (const BlobDamage& damage : read_blobs({&record, 1}, {&destination, 1})) {
    damaged(text("its record {} is unreadable: {}", escaped(entry.name), damage.cause));
  }
  return bytes;
}

void ZipReader::confirm_name(const ZipEntry& entry) const {
  std::string header = read_string(*source_, entry.header_offset, zip::kLocalHeaderSize + entry.name.size());
  std::ranges::replace(std::span(header).subspan(zip::kLocalHeaderSize), '\\', '/');
  if (!header.ends_with(entry.name)) {
    damaged(text("its zip directory and its record {} disagree on the name", escaped(entry.name)));
  }
}

}  // namespace ferry::detail

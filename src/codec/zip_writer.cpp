#include "codec/zip_writer.h"

#include <algorithm>
#include <initializer_list>
#include <utility>

#include "base/little_endian.h"
#include "codec/zip_format.h"

namespace ferry::detail {
namespace {

constexpr std::uint16_t kPaddingField = 'F' | 'B' << 8U;  // PyTorch pads with the same extra field.
constexpr std::uint16_t kPlainVersion = 20;
constexpr std::uint16_t kZip64Version = 45;
constexpr std::uint16_t kFirstOfJanuary1980 = 0x21;  // A fixed date keeps the output reproducible.

template <typename T>
void put(std::string& out, std::initializer_list<std::uint64_t> values) {
  for (const std::uint64_t value : values) append_le<T>(out, value);
}

std::uint64_t narrowed(std::uint64_t value) { return std::min(value, zip::kInZip64Field); }

/// Returns the zip64 extra field for those of a record's numbers that need it, or nothing if none does.
std::string zip64_field(std::uint64_t size, std::uint64_t header_offset) {
  std::string values;
  for (const std::uint64_t value : {size, size, header_offset}) {
    if (value >= zip::kInZip64Field) put<std::uint64_t>(values, {value});
  }
  std::string field;
  if (!values.empty()) put<std::uint16_t>(field, {zip::kZip64Field, values.size()});
  return field + values;
}

/// Appends the fields that a record's local and central headers share, up to the checksum. The checksum is
/// known only once the data has been read, so it follows the data in a descriptor.
void put_common_fields(std::string& out, bool wide, std::uint64_t size) {
  const std::uint64_t flags = zip::kUtf8Flag | (size > 0 ? zip::kDescriptorFlag : 0U);
  put<std::uint16_t>(out,
                     {wide ? kZip64Version : kPlainVersion, flags, zip::kStored, 0, kFirstOfJanuary1980});
}

}  // namespace

void ZipWriter::reserve(std::size_t records) {
  constexpr std::size_t kUsualHeaderBytes = 224;
  layout_.reserve(records, records * kUsualHeaderBytes);
  records_.reserve(records);
}

void ZipWriter::flush() {
  layout_.add_bytes(bytes_);
  bytes_.clear();
}

void ZipWriter::add_checksum_of(std::size_t blob) {
  if (!checksums_) return put<std::uint32_t>(bytes_, {0});
  flush();
  layout_.add_checksum_of(blob);
}

void ZipWriter::add(std::string name, Blob blob, std::optional<std::uint64_t> block_offset) {
  const std::uint64_t offset = layout_.size();
  const std::uint64_t size = blob.size();
  const std::string wide = zip64_field(size, offset);
  const std::uint64_t fields = wide.size() + 4;
  const std::uint64_t unpadded = offset + zip::kLocalHeaderSize + name.size() + fields;
  const std::uint64_t unit = block_offset ? os::kBlockAlignment : alignment_;
  const std::uint64_t padding = (unit + block_offset.value_or(0) - unpadded % unit) % unit;
  const std::uint64_t stated_size = size >= zip::kInZip64Field ? zip::kInZip64Field : 0;

  put<std::uint32_t>(bytes_, {zip::kLocalHeader});
  put_common_fields(bytes_, !wide.empty(), size);
  put<std::uint32_t>(bytes_, {0, stated_size, stated_size});
  put<std::uint16_t>(bytes_, {name.size(), fields + padding});
  bytes_ += name;
  bytes_ += wide;
  put<std::uint16_t>(bytes_, {kPaddingField, padding});
  bytes_.append(padding, 'Z');
  flush();

  const std::size_t index = layout_.add_blob(std::move(blob));
  records_.push_back({std::move(name), offset, size});
  if (size == 0) return;
  put<std::uint32_t>(bytes_, {zip::kDescriptor});
  add_checksum_of(index);
  (wide.empty() ? put<std::uint32_t> : put<std::uint64_t>)(bytes_, {size, size});
  flush();
}

void ZipWriter::add_central_header(const Record& record, std::size_t blob) {
  const std::string wide = zip64_field(record.size, record.header_offset);
  put<std::uint32_t>(bytes_, {zip::kCentralHeader});
  put<std::uint16_t>(bytes_, {kZip64Version});
  put_common_fields(bytes_, !wide.empty(), record.size);
  add_checksum_of(blob);
  put<std::uint32_t>(bytes_, {narrowed(record.size), narrowed(record.size)});
  put<std::uint16_t>(bytes_, {record.name.size(), wide.size(), 0, 0, 0});
  put<std::uint32_t>(bytes_, {0, narrowed(record.header_offset)});
  bytes_ += record.name;
  bytes_ += wide;
  flush();
}

Layout ZipWriter::finish() && {
  const std::uint64_t start = layout_.size();
  const std::uint64_t count = records_.size();
  for (std::size_t i = 0; i < count; ++i) add_central_header(records_[i], i);
  const std::uint64_t end = layout_.size();

  put<std::uint32_t>(bytes_, {zip::kEnd64});
  put<std::uint64_t>(bytes_, {zip::kEnd64Size - 12});
  put<std::uint16_t>(bytes_, {kZip64Version, kZip64Version});
  put<std::uint64_t>(bytes_, {0, count, count, end - start, start});

  put<std::uint32_t>(bytes_, {zip::kEnd64Locator, 0});
  put<std::uint64_t>(bytes_, {end});
  put<std::uint32_t>(bytes_, {1});

  const std::uint64_t short_count = std::min<std::uint64_t>(count, 0xFFFF);
  put<std::uint32_t>(bytes_, {zip::kEnd, 0});
  put<std::uint16_t>(bytes_, {short_count, short_count});
  put<std::uint32_t>(bytes_, {narrowed(end - start), narrowed(start)});
  put<std::uint16_t>(bytes_, {0});
  flush();
  return std::move(layout_);
}

}  // namespace ferry::detail

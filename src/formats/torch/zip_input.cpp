#include "formats/torch/zip_input.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/limits.h"
#include "formats/large_bytes.h"
#include "formats/program/pt2_input.h"
#include "formats/program/torchscript_input.h"
#include "formats/torch/archive_reader.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kPickle = "data.pkl";

/// These records describe the input's layout, so they are not copied to an output. The writer makes its own.
constexpr auto kLayoutRecords =
    std::to_array<std::string_view>({kPickle, "byteorder", "version", ".data/version", ".format_version",
                                     ".storage_alignment", ".data/serialization_id"});

bool has_file_name(std::string_view path, std::string_view name) {
  return path.substr(path.rfind('/') + 1) == name;
}

[[noreturn]] void fail_other_zip(const ZipReader& zip, const std::string& file) {
  std::vector<std::string> names;
  bool has_storages = false;
  for (const ZipEntry& entry : zip.entries()) {
    if (has_file_name(entry.name, "model.json")) {
      fail(ErrorKind::format,
           text("{} is a TorchScript archive in the obsolete layout of PyTorch 1.2 and earlier.", file),
           "Load it in PyTorch 1.4, and save its state_dict() with torch.save.");
    }
    has_storages = has_storages || entry.name.ends_with("/data/0");
    if (!is_macos_metadata(entry.name)) names.push_back(escaped(entry.name));
  }
  if (has_storages) fail_damaged(file, "its record data.pkl, which describes the tensors, is missing");
  if (names.empty())
    fail(ErrorKind::format, text("{} is an empty zip file.", file), "Check the step that made it.");
  fail(ErrorKind::format, text("{} is not a checkpoint but a zip file that holds {}.", file, listed(names)),
       "Unzip it, and open the checkpoint inside.");
}

/// Returns the folder that holds data.pkl, with its trailing slash. PyTorch writes one folder, of any name,
/// but zipping the file again can add or remove levels.
std::string_view find_root_folder(const ZipReader& zip, const std::string& file) {
  std::vector<std::string_view> folders;
  for (const ZipEntry& entry : zip.entries()) {
    if (has_file_name(entry.name, kPickle) && !is_macos_metadata(entry.name)) {
      folders.push_back(entry.name.substr(0, entry.name.size() - kPickle.size()));
    }
  }
  if (folders.empty()) fail_other_zip(zip, file);
  const std::string_view root = *std::ranges::min_element(folders, {}, &std::string_view::size);
  for (const std::string_view other : folders) {
    if (other.starts_with(root)) continue;
    fail(ErrorKind::format,
         text("{} is a zip file that holds several unzipped checkpoints, such as {} and {}.", file,
              escaped(root), escaped(other)),
         "Unzip it, and zip the folder that you need on its own with `zip -0 -r`.");
  }
  return root;
}

/// PyTorch's reader wants every record in one top-level folder, and a version among them.
bool has_stock_layout(const ZipReader& zip, std::string_view folder, const ArchiveReader& archive) {
  const auto is_inside = [&](const ZipEntry& entry) { return entry.name.starts_with(folder); };
  return std::ranges::count(folder, '/') == 1 && std::ranges::all_of(zip.entries(), is_inside) &&
         (archive.find("version") != nullptr || archive.find(".data/version") != nullptr);
}

/// Keeps the records that someone added to the archive.
void read_attachments(const ZipReader& zip, std::string_view folder, Document& document) {
  for (const ZipEntry& entry : zip.entries()) {
    const bool inside = entry.name.starts_with(folder);
    const std::string_view name = entry.name.substr(inside ? folder.size() : 0);
    if (inside && (name.starts_with("data/") || std::ranges::count(kLayoutRecords, name) > 0)) continue;
    if (is_macos_metadata(entry.name)) continue;
    // This could be a record that matters, such as byteorder, whose name is damaged in the directory.
    zip.confirm_name(entry);
    if (name.size() > kLongestRecordName)
      fail_limit(document.name, "one of its records has an overlong name");
    document.attachments.push_back({std::string(name), zip.blob(entry)});
  }
}

NodeId read_root(const ArchiveReader& archive, Document& document) {
  const ZipEntry& record = *archive.find(kPickle);
  const SourcePtr pickle = archive.open_pickle(record);
  if (document.storages.empty() && document.graph.size() < pickle->size())
    document.graph.reserve(
        std::min(pickle->size() / 4, pickle->memory() != nullptr ? kMaxNodes : kMaxNodes / 20));
  Cursor cursor(*pickle, document.name);
  return read_streamed_pickle(pickle, cursor, document, {.limits = limits_of(record)});
}

}  // namespace

bool looks_like_zip(std::string_view head) {
  return head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06");
}

void read_torch_zip(const SourcePtr& source, Document& document) {
  const ZipReader zip(source);
  document.has_checksums = zip.has_checksums();
  document.trailing_bytes = document.file_size - zip.end();
  if (const std::optional<std::string_view> folder = find_pt2_folder(zip))
    return read_pt2(zip, *folder, document);
  const std::string_view folder = find_root_folder(zip, document.name);
  ArchiveReader archive(zip, folder, document);
  if (archive.find("constants.pkl") != nullptr) return read_torchscript(zip, folder, document);
  document.format = Format::torch_zip;
  document.vocabulary.is_misplaced = !has_stock_layout(zip, folder, archive);
  read_attachments(zip, folder, document);
  const auto first = static_cast<NodeId>(document.graph.size());
  document.root = read_root(archive, document);
  archive.attach_storages(first, "data");
  archive.require_complete();
}

}  // namespace ferry::detail

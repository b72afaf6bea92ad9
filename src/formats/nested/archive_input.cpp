#include "formats/nested/archive_input.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/tar_reader.h"
#include "codec/zip_reader.h"
#include "formats/formats.h"
#include "formats/nested/archive.h"
#include "formats/nested/collection.h"
#include "formats/not_a_checkpoint.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kMemberHead = 512;

/// Reads `content` as the document, which then goes on describing the file around it.
void read_in_place_of(const SourcePtr& outer, const SourcePtr& content, Document& document) {
  const std::string name = document.name;
  read_file(content, content->name(), document);
  document.name = name;
  document.file_size = outer->size();
  document.inputs = {outer};
}

bool is_archivers_own(std::string_view path) {
  return path.substr(path.rfind('/') + 1).starts_with("._") || path.starts_with("__MACOSX/") ||
         path.ends_with(".DS_Store");
}

SourcePtr member_source(const Document& document, const Archive::Member& member) {
  Blob blob = member.blob;
  locate({&blob, 1});
  return slice_source(blob.source, blob.offset, blob.stored_size,
                      text("{} in {}", escaped(member.path), document.name));
}

bool is_wrapped(const Document& file) {
  return file.origin.archive || file.origin.compression != Compression::none;
}

/// Marks the members that are checkpoints, and returns the others as Document::unexamined words them.
std::vector<std::string> find_checkpoints(Archive& archive, const Document& document) {
  std::vector<std::string> others;
  for (Archive::Member& member : archive.members) {
    if (is_archivers_own(member.entry.name)) continue;
    if (!member.entry.is_plain) {
      others.push_back(text("{} (a link or a special file)", escaped(member.path)));
      continue;
    }
    const SourcePtr bytes = member_source(document, member);
    member.is_checkpoint = is_known_format(read_string(*bytes, 0, std::min(bytes->size(), kMemberHead)));
    if (member.is_checkpoint) continue;
    if (!archive.tar && member.path.ends_with(".pth"))
      fail_damaged(document.name, text("its file {} is not a checkpoint", escaped(member.path)));
    others.push_back(text("{} (not a checkpoint)", escaped(member.path)));
  }
  return others;
}

void read_collection(Archive& archive, std::vector<std::string>& others, Document& document) {
  Collection collection(document);
  for (Archive::Member& member : archive.members) {
    if (!member.is_checkpoint) continue;
    try {
      const SourcePtr bytes = member_source(document, member);
      Document file = read_within(document, [&](Document& part) { read_file(bytes, bytes->name(), part); });
      archive.is_rewritable = archive.is_rewritable && !is_wrapped(file);
      member.file = collection.add(member.path, std::move(file));
    } catch (const Error& error) {
      if (error.kind() != ErrorKind::format) throw;
      member.is_checkpoint = false;
      others.push_back(text("{} (in a format that is not read)", escaped(member.path)));
      document.warnings.push_back(text("{} It is left out.", error.cause()));
    }
  }
  if (document.graph.items(document.root).empty())
    fail(ErrorKind::format, document.warnings.front(),
         "The archive holds no other checkpoint that can be read.");
}

void read_members(const SourcePtr& source, Archive archive, Document& document) {
  std::vector<std::string> others = find_checkpoints(archive, document);
  const auto first = std::ranges::find_if(archive.members, &Archive::Member::is_checkpoint);
  if (first == archive.members.end()) {
    fail(ErrorKind::format,
         text("{} is a tar or zip archive with no checkpoint in it{}{}.", document.name,
              others.empty() ? "" : ": it holds ", listed(others)),
         "Check that it is the right file.");
  }
  archive.is_collection = std::ranges::count_if(archive.members, &Archive::Member::is_checkpoint) > 1;
  if (archive.is_collection) {
    read_collection(archive, others, document);
  } else {
    read_in_place_of(source, member_source(document, *first), document);
    archive.is_rewritable = !is_wrapped(document);
    document.origin.compression = Compression::none;
  }
  document.origin.archive = std::make_shared<const Archive>(std::move(archive));
  document.unexamined.insert(document.unexamined.end(), others.begin(), others.end());
}

/// Refuses the tar files whose members make sense only together.
void refuse_joint_members(const std::vector<TarEntry>& entries, const std::string& file) {
  const auto has = [&](std::string_view ending) {
    return std::ranges::any_of(entries, [&](const TarEntry& entry) { return entry.name.ends_with(ending); });
  };
  if (has("storages") && has("tensors") && has("pickle")) {
    fail(ErrorKind::format, text("{} is a tar archive in the format of PyTorch 0.1.", file),
         "If you trust it, load it with torch.load(..., weights_only=False) and save it again.");
  }
  if (has(".distcp") || has(".zarray")) {
    fail(ErrorKind::format, text("{} is a tar archive of a distributed checkpoint.", file),
         "Unpack it with `tar xf`, and open the folder that holds the shards.");
  }
  if (has("/data.pkl") && has("/data/0")) {
    fail(ErrorKind::format, text("{} is a tar archive of an unzipped checkpoint.", file),
         "Unpack it with `tar xf`, and zip the folder that holds data.pkl with `zip -0 -r`.");
  }
}

}  // namespace

void read_compressed(const SourcePtr& source, Document& document) {
  const SourcePtr content = decompress(*source, [&](std::string_view start) {
    const std::string_view head = start.substr(0, kMemberHead);
    if (!is_known_format(head))
      fail_unrecognised(*memory_source(text("what {} decompresses to", document.name), std::string(start)),
                        head);
  });
  const std::uint64_t outer_size = document.nesting.compressed_size;
  document.nesting.compressed_size = outer_size != 0 ? outer_size : source->size();
  read_in_place_of(source, content, document);
  document.nesting.compressed_size = outer_size;
  document.origin.compression =
      compression_of(read_string(*source, 0, std::min(source->size(), kMemberHead)));
  document.has_checksums = true;  // The stream's own checksum has been verified.
  // Only joblib writes a pickle as a bare zlib stream.
  if (document.format == Format::pickle && document.origin.compression == Compression::zlib)
    document.format = Format::joblib;
}

void read_tar(const SourcePtr& source, Document& document) {
  const std::vector<TarEntry> entries = list_tar(*source);
  refuse_joint_members(entries, document.name);
  Archive archive{.tar = source};
  std::set<std::string> seen;
  // Of two files with one name, unpacking leaves the later.
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    std::string path = entry->name.substr(entry->name.starts_with("./") ? 2 : 0);
    if (seen.insert(path).second)
      archive.members.push_back({std::move(path), *entry, {source, entry->offset, entry->size}});
  }
  std::ranges::reverse(archive.members);
  read_members(source, std::move(archive), document);
}

bool read_other_zip(const SourcePtr& source, Document& document) {
  std::optional<ZipReader> zip;
  try {
    zip.emplace(source);
  } catch (const Error&) {
    return false;
  }
  std::vector<std::string_view> names;
  for (const ZipEntry& entry : zip->entries()) names.push_back(entry.name);
  refuse_foreign_zip(*source, names);
  const auto marker = std::ranges::find_if(names, [](std::string_view name) {
    return name.ends_with("_stable_baselines3_version") || name == "policy.pth";
  });
  if (marker == names.end()) return false;
  if (names.size() > kMaxMembers)
    fail_limit(document.name, text("it has more than {}", counted(kMaxMembers, "file")));
  // Zipping the files again can put them in a folder.
  const std::string_view folder = marker->substr(0, marker->rfind('/') + 1);
  Archive archive;
  for (const ZipEntry& entry : zip->entries()) {
    Archive::Member& member = archive.members.emplace_back();
    member.path = entry.name.substr(entry.name.starts_with(folder) ? folder.size() : 0);
    member.entry.name = entry.name;
    member.blob = zip->blob(entry);
  }
  read_members(source, std::move(archive), document);
  return true;
}

}  // namespace ferry::detail

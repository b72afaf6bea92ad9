#include "formats/nested/archive_input.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/tar_reader.h"
#include "codec/zip_reader.h"
#include "formats/formats.h"
#include "formats/nested/collection.h"
#include "formats/not_a_checkpoint.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kMemberHead = 512;

struct Member {
  std::string name;
  SourcePtr bytes;
};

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

void read_members(const SourcePtr& source, std::vector<Member> members, std::vector<std::string> others,
                  Document& document) {
  std::erase_if(members, [&](const Member& member) {
    if (is_archivers_own(member.name)) return true;
    const std::string head = read_string(*member.bytes, 0, std::min(member.bytes->size(), kMemberHead));
    if (is_known_format(head)) return false;
    others.push_back(text("{} (not a checkpoint)", escaped(member.name)));
    return true;
  });
  if (members.empty()) {
    fail(ErrorKind::format,
         text("{} is a tar or zip archive with no checkpoint in it{}{}.", document.name,
              others.empty() ? "" : ": it holds ", listed(others)),
         "Check that it is the right file.");
  }
  if (members.size() == 1) {
    read_in_place_of(source, members.front().bytes, document);
    document.origin.compression = Compression::none;
  } else {
    Collection collection(document);
    for (const Member& member : members) {
      try {
        collection.add(member.name, read_within(document, [&](Document& part) {
                         read_file(member.bytes, member.bytes->name(), part);
                       }));
      } catch (const Error& error) {
        if (error.kind() != ErrorKind::format) throw;
        others.push_back(text("{} (in a format that is not read)", escaped(member.name)));
        document.warnings.push_back(text("{} It is left out.", error.cause()));
      }
    }
    if (document.graph.items(document.root).empty())
      fail(ErrorKind::format, document.warnings.front(),
           "The archive holds no other checkpoint that can be read.");
  }
  document.origin.is_archive = true;
  document.unexamined.insert(document.unexamined.end(), others.begin(), others.end());
}

SourcePtr member_source(const Document& document, std::string_view name, SourcePtr parent,
                        std::uint64_t offset, std::uint64_t size) {
  return slice_source(std::move(parent), offset, size, text("{} in {}", escaped(name), document.name));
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
  read_in_place_of(source, content, document);
  document.origin.compression =
      compression_of(read_string(*source, 0, std::min(source->size(), kMemberHead)));
  document.has_checksums = true;  // The stream's own checksum has been verified.
  // Only joblib writes a pickle as a bare zlib stream.
  if (document.format == Format::pickle && document.origin.compression == Compression::zlib)
    document.format = Format::joblib;
}

void read_tar(const SourcePtr& source, Document& document) {
  std::vector<TarEntry> entries = list_tar(*source);
  refuse_joint_members(entries, document.name);
  std::vector<Member> members;
  std::vector<std::string> others;
  std::set<std::string> seen;
  // Of two files with one name, unpacking leaves the later.
  for (auto entry = entries.rbegin(); entry != entries.rend(); ++entry) {
    if (entry->name.starts_with("./")) entry->name.erase(0, 2);
    if (!seen.insert(entry->name).second) continue;
    if (entry->is_plain) {
      members.push_back(
          {entry->name, member_source(document, entry->name, source, entry->offset, entry->size)});
    } else {
      others.push_back(text("{} (a link or a special file)", escaped(entry->name)));
    }
  }
  std::ranges::reverse(members);
  read_members(source, std::move(members), std::move(others), document);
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
  std::vector<Member> members;
  for (const ZipEntry& entry : zip->entries()) {
    Blob blob = zip->blob(entry);
    locate({&blob, 1});
    const std::string_view name = entry.name.substr(entry.name.starts_with(folder) ? folder.size() : 0);
    if (name.ends_with(".pth") && !is_archivers_own(entry.name)) {
      const std::string head =
          read_string(*blob.source, blob.offset, std::min(blob.stored_size, kMemberHead));
      if (!is_known_format(head))
        fail_damaged(document.name, text("its file {} is not a checkpoint", escaped(name)));
    }
    members.push_back(
        {std::string(name), member_source(document, name, blob.source, blob.offset, blob.stored_size)});
  }
  read_members(source, std::move(members), {}, document);
  return true;
}

}  // namespace ferry::detail

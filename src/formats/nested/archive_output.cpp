#include "formats/nested/archive_output.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/text.h"
#include "codec/zip_writer.h"
#include "formats/nested/archive.h"
#include "formats/nested/nested_output.h"
#include "io/sources/layout_source.h"

namespace ferry::detail {
namespace {

using MemberRoots = std::map<std::string, NodeId>;

/// Returns the present root of each checkpoint by its path, or nothing if a value lies outside them all.
std::optional<MemberRoots> member_roots(const Document& document) {
  const Archive& archive = *document.origin.archive;
  const Graph& graph = document.graph;
  std::set<std::string_view> paths;
  for (const Archive::Member& member : archive.members) {
    if (member.is_checkpoint) paths.insert(member.path);
  }
  if (!archive.is_collection) return MemberRoots{{std::string(*paths.begin()), document.root}};
  MemberRoots roots;
  for (std::vector<std::pair<std::string, NodeId>> folders{{"", document.root}}; !folders.empty();) {
    const auto [prefix, dict] = std::move(folders.back());
    folders.pop_back();
    const auto inside = paths.lower_bound(prefix);
    if (!graph.is(dict, Kind::dict) || inside == paths.end() || !inside->starts_with(prefix))
      return std::nullopt;
    const std::span<const NodeId> pairs = graph.items(dict);
    for (std::size_t i = 0; i < pairs.size(); i += 2) {
      if (!graph.is(pairs[i], Kind::string)) return std::nullopt;
      std::string path = prefix + std::string(graph.bytes(pairs[i]));
      if (paths.contains(path))
        roots.emplace(std::move(path), pairs[i + 1]);
      else
        folders.emplace_back(path + '/', pairs[i + 1]);
    }
  }
  return roots;
}

class ArchiveWriter {
 public:
  explicit ArchiveWriter(const Document& document)
      : document_(document),
        archive_(*document.origin.archive),
        roots_(member_roots(document).value_or(MemberRoots())) {}

  OutputPlan plan() && {
    archive_.tar ? lay_out_tar() : lay_out_zip();
    return std::move(plan_);
  }

 private:
  /// Returns nothing if the checkpoint has been removed.
  std::optional<OutputPlan> plan_member(const Archive::Member& member) {
    const auto root = roots_.find(member.path);
    if (root == roots_.end()) return std::nullopt;
    OutputPlan own = !archive_.is_collection ? plan_output(document_, own_format(document_))
                     : member.file           ? plan_file(document_, *member.file, root->second)
                                             : plan_bytes(document_, root->second);
    std::ranges::copy(own.warnings, std::back_inserter(plan_.warnings));
    std::ranges::copy(own.read_in_part, std::back_inserter(plan_.read_in_part));
    return own;
  }

  void lay_out_zip() {
    ZipWriter zip;
    for (const Archive::Member& member : archive_.members) {
      Blob blob = member.blob;
      if (member.is_checkpoint) {
        std::optional<OutputPlan> own = plan_member(member);
        if (!own) continue;
        std::ranges::remove_copy(own->blob_storages, std::back_inserter(plan_.read_in_part), kNoStorage);
        blob = whole_blob(layout_source(document_.name, std::move(own->layout)));
      }
      zip.add(member.entry.name, std::move(blob));
      plan_.blob_storages.push_back(kNoStorage);
    }
    plan_.layout = std::move(zip).finish();
  }

  /// Whatever lies between the checkpoints is copied, which keeps folders, links and the end marker.
  void lay_out_tar() {
    std::uint64_t done = 0;
    const auto copy_up_to = [&](std::uint64_t end) {
      plan_.layout.add_blob({.source = archive_.tar, .offset = done, .stored_size = end - done});
      plan_.blob_storages.push_back(kNoStorage);
    };
    for (const Archive::Member& member : archive_.members) {
      if (!member.is_checkpoint) continue;
      copy_up_to(member.entry.start);
      done = member.entry.offset + member.entry.size + tar_padding(member.entry.size);
      const std::optional<OutputPlan> own = plan_member(member);
      if (!own) continue;
      plan_.layout.add_bytes(resized_tar_header(*archive_.tar, member.entry, own->layout.size()));
      plan_.layout.append(own->layout);
      plan_.layout.add_bytes(std::string(tar_padding(own->layout.size()), '\0'));
      std::ranges::copy(own->blob_storages, std::back_inserter(plan_.blob_storages));
    }
    copy_up_to(archive_.tar->size());
  }

  const Document& document_;
  const Archive& archive_;
  MemberRoots roots_;
  OutputPlan plan_;
};

}  // namespace

bool fits_its_archive(const Document& document) {
  return document.origin.archive && document.origin.archive->is_rewritable && member_roots(document);
}

bool names_its_archive(const Document& document, const std::filesystem::path& path) {
  const std::string name = lowercase(path.filename().string());
  if (!document.origin.archive) return false;
  if (!document.origin.archive->tar) return name.ends_with(".zip");
  // People give these two endings to the files of torch.save.
  if (name.ends_with(".pth.tar") || name.ends_with(".pt.tar")) return false;
  return name.ends_with(".tar") || name.ends_with(".tar.gz") || name.ends_with(".tgz") ||
         name.ends_with(".nemo");
}

OutputPlan plan_archive(const Document& document) { return ArchiveWriter(document).plan(); }

}  // namespace ferry::detail

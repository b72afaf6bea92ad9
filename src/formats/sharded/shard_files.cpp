#include "formats/sharded/shard_files.h"

#include <algorithm>

#include "base/fail.h"
#include "base/paths.h"
#include "io/sources/file_pool.h"

namespace ferry::detail {

bool is_shard_name(const std::string& name) {
  const std::filesystem::path path(name);
  return !name.empty() && name.find('\0') == std::string::npos && !path.has_root_path() &&
         std::none_of(path.begin(), path.end(),
                      [](const std::filesystem::path& part) { return part == ".."; });
}

ShardFiles::ShardFiles(const std::filesystem::path& listing)
    : path_(listing), folder_(listing.parent_path()), listing_(escaped(listing.string())) {}

void ShardFiles::open(const std::vector<std::string>& names) {
  std::vector<std::string> missing;
  for (const std::string& name : names) {
    if (!files_.try_emplace(name).second) continue;
    if (!is_shard_name(name)) {
      fail(ErrorKind::unsafe, text("{} names \"{}\", which is outside its folder.", listing_, escaped(name)),
           "Shards lie beside their index. If you trust it, move the file there and correct its name.");
    }
    if (file_kind(folder_ / name) != FileKind::file) missing.push_back(escaped(name));
  }
  if (!missing.empty() && (folder_ == "/dev" || folder_ == "/dev/fd")) {
    fail(ErrorKind::unsupported, text("{} lists shards, which cannot be found from a stream.", listing_),
         "Give the path of the index, or of its folder.");
  }
  if (!missing.empty()) {
    fail(ErrorKind::damaged,
         text("{} is incomplete: {} {} missing.", listing_, listed(missing, 10),
              missing.size() == 1 ? "is" : "are"),
         "Copy or download every shard into its folder. If they are symlinks, check where those point.");
  }
  const FilePool pool;
  for (auto& [name, file] : files_) file = pool.open(folder_ / name);
}

void ShardFiles::describe_in(Document& document) const {
  // The paths stay right when the working directory changes.
  document.parts = {absolute_path(path_)};
  for (const auto& [name, file] : files_) {
    document.parts.push_back(absolute_path(folder_ / name));
    document.inputs.push_back(file);
    document.file_size += file->size();
  }
}

}  // namespace ferry::detail

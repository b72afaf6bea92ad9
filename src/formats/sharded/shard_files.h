// Opens the shard files that an index or a metadata file names.
#pragma once

#include <filesystem>
#include <map>
#include <string>
#include <vector>

#include "graph/document.h"
#include "io/source.h"

namespace ferry::detail {

/// Returns true if the name stays within its folder. A symlink may still lead out of it, as in Hugging Face's
/// cache.
[[nodiscard]] bool is_shard_name(const std::string& name);

class ShardFiles {
 public:
  /// `listing` is the file that names the shards. They lie in its folder.
  explicit ShardFiles(const std::filesystem::path& listing);

  /// Opens all the shards at once, so that one error can name every missing one.
  void open(const std::vector<std::string>& names);

  [[nodiscard]] const SourcePtr& at(const std::string& name) const { return files_.at(name); }
  /// Records the files' paths in `document`, and adds the shards' sizes to its size.
  void describe_in(Document& document) const;

 private:
  std::filesystem::path path_;
  std::filesystem::path folder_;
  std::string listing_;
  std::map<std::string, SourcePtr> files_;
};

}  // namespace ferry::detail

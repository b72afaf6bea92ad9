// Describes an archive of checkpoints and other files well enough to write it again.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "codec/tar_reader.h"
#include "graph/document.h"

namespace ferry::detail {

struct Archive {
  struct Member {
    std::string path;  ///< In a collection, these keys lead to its objects.
    /// This is where it lies in a tar file. Of a zip file's member, only the name is set.
    TarEntry entry;
    Blob blob;
    bool is_checkpoint = false;
    /// In a collection this describes the checkpoint, unless it is a program and so has a file node.
    std::shared_ptr<const Document> file{};
  };

  SourcePtr tar{};  ///< This is null for a zip file.
  std::vector<Member> members{};
  bool is_collection = false;  ///< If false, the document is its one checkpoint.
  bool is_rewritable = true;   ///< This is false if a checkpoint in it is compressed or is an archive itself.
};

}  // namespace ferry::detail

// Reads any number of files with a few descriptors.
#pragma once

#include <cstddef>
#include <filesystem>
#include <memory>

#include "io/source.h"

namespace ferry::detail {

/// Keeps the files that were used last open, and opens the others again when they are read. If one has been
/// replaced or changed by then, that is an error, so data never comes from another version of a file.
class FilePool {
 public:
  static constexpr std::size_t kOpenFiles = 32;

  FilePool();

  /// Does what open_file() does. The source may outlive the pool.
  [[nodiscard]] SourcePtr open(const std::filesystem::path& path) const;

 private:
  class Recent;
  class Member;

  std::shared_ptr<Recent> recent_;
};

}  // namespace ferry::detail

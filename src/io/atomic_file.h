// The sink behind create_file() for regular files.
#pragma once

#include <filesystem>
#include <memory>
#include <string>

#include "io/sink.h"

namespace ferry::detail {

struct AtomicFileOptions {
  bool durable = true;
  bool try_unnamed = true;  ///< False takes the route for file systems that lack O_TMPFILE.
};

/// `target` is a regular file or nothing yet, and is no symlink. Messages call it `name`.
[[nodiscard]] std::unique_ptr<Sink> atomic_file(const std::filesystem::path& target, std::string name,
                                                const AtomicFileOptions& options);

}  // namespace ferry::detail

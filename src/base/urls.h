// The engine has no network code. The Python package lends it fsspec as a UrlSystem, and a URL then stands
// wherever a path may, so that folders, shards and saving follow the same rules as on a disk.
//
// The engine sees only a URL's name, which lacks its password and query. Messages therefore cannot leak them.
#pragma once

#include <cstdint>
#include <filesystem>
#include <functional>
#include <memory>
#include <span>
#include <stdexcept>
#include <string>
#include <vector>

#include "base/paths.h"
#include "tensorferry/reader.h"

namespace ferry::detail {

/// A request has failed for good, and what() is the whole message. This is not an Error, so that no code
/// which passes over an unreadable file can mistake an outage for one. In Python its own exception takes this
/// place.
class UrlFailure : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An upload has broken off for a passing reason, and is to be made again from its start.
class UploadBrokenOff : public std::exception {};

/// A file that is being uploaded. If it is destroyed before commit(), the old file stays.
class Upload {
 public:
  Upload() = default;
  Upload(const Upload&) = delete;
  Upload& operator=(const Upload&) = delete;
  virtual ~Upload() = default;

  /// These may throw UploadBrokenOff.
  virtual void write(std::span<const std::byte> block) = 0;
  virtual void commit() = 0;
};

/// Calls `write`, which creates a file, fills and commits it, until its upload does not break off. The
/// UrlSystem waits between the attempts, and limits their number.
void until_uploaded(const std::function<void()>& write);

/// Each member waits through check_cancelled(), except for remove().
class UrlSystem {
 public:
  UrlSystem() = default;
  UrlSystem(const UrlSystem&) = delete;
  UrlSystem& operator=(const UrlSystem&) = delete;
  virtual ~UrlSystem() = default;

  /// Returns the name of a URL. The other members then take it, and the names beside and below it. If two
  /// URLs have one name, it means the later.
  [[nodiscard]] virtual std::string add(const std::string& url) = 0;

  [[nodiscard]] virtual FileKind kind(const std::string& name) = 0;
  [[nodiscard]] virtual std::vector<std::string> list(const std::string& folder) = 0;

  /// The reader yields one version of the file, or throws. It is thread-safe.
  [[nodiscard]] virtual std::shared_ptr<Reader> open(const std::string& name) = 0;

  /// `size` is that of the file, or 0 if it is not known.
  [[nodiscard]] virtual std::unique_ptr<Upload> create(const std::string& name, std::uint64_t size) = 0;
  virtual void make_folder(const std::string& name) = 0;

  /// Removes files in order. It soon gives up on a server that fails, and returns the names that are left.
  [[nodiscard]] virtual std::vector<std::string> remove(const std::vector<std::string>& names) noexcept = 0;
};

/// While this lives, `system` serves the URLs that this thread uses. It may be null.
class UrlScope {
 public:
  explicit UrlScope(std::shared_ptr<UrlSystem> system);
  UrlScope(const UrlScope&) = delete;
  UrlScope& operator=(const UrlScope&) = delete;
  ~UrlScope();

 private:
  std::shared_ptr<UrlSystem> system_;
  const std::shared_ptr<UrlSystem>* outer_;
};

[[nodiscard]] bool has_url_system();

/// Returns the system that serves `url`. Without one, it throws ErrorKind::unsupported.
[[nodiscard]] std::shared_ptr<UrlSystem> url_system(const std::filesystem::path& url);

}  // namespace ferry::detail

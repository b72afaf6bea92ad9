// Questions about a path that may be a URL, which std::filesystem would take for a missing file.
#pragma once

#include <cstdint>
#include <filesystem>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace ferry::detail {

/// These characters end a folder's name in a path of this system.
inline constexpr std::string_view kPathSeparators =
    std::filesystem::path::preferred_separator == '/' ? "/" : "/\\";

enum class FileKind : std::uint8_t { missing, file, folder, other };

/// Returns true if `word` starts as fsspec's URLs do, as with `s3://` or `simplecache::s3://`.
[[nodiscard]] bool is_url_text(std::string_view word);

/// Returns the local path that a `file://` URL names, or nothing for any other word.
[[nodiscard]] std::optional<std::string> file_url_path(std::string_view word);

/// Returns true for a URL, and for a path that was made from one.
[[nodiscard]] bool is_url(const std::filesystem::path& path);

/// Returns the text of such a path. It has slashes even where the system joins names with a backslash.
[[nodiscard]] std::string url_text(const std::filesystem::path& path);

/// Follows symlinks. A local path that cannot be examined counts as missing, but such a URL throws.
[[nodiscard]] FileKind file_kind(const std::filesystem::path& path);

/// Returns the sorted names in a folder. An empty path means the current folder.
[[nodiscard]] std::vector<std::string> list_folder(const std::filesystem::path& folder);

/// Returns a path that stays right when the working directory changes.
[[nodiscard]] std::filesystem::path absolute_path(const std::filesystem::path& path);

/// Returns the one spelling that all paths of an existing file share, or else an empty path.
[[nodiscard]] std::filesystem::path canonical_path(const std::filesystem::path& path);

/// Returns true if both lead to one file or folder.
[[nodiscard]] bool same_file(const std::filesystem::path& a, const std::filesystem::path& b);

}  // namespace ferry::detail

#include "base/paths.h"

#include <algorithm>

#include "base/fail.h"
#include "base/limits.h"
#include "base/urls.h"

namespace ferry::detail {
namespace {

namespace fs = std::filesystem;

/// Returns what follows the colon of a URL's protocol, or all of `word` if it does not start with one.
std::string_view after_protocol(std::string_view word) {
  const auto is_letter = [](char c) { return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z'); };
  const auto fits = [&](char c) {
    return is_letter(c) || (c >= '0' && c <= '9') ||
           std::string_view("+._-").find(c) != std::string_view::npos;
  };
  for (std::string_view rest = word;;) {
    const auto size = static_cast<std::size_t>(std::ranges::find_if_not(rest, fits) - rest.begin());
    if (size < 2 || !is_letter(rest.front()) || !rest.substr(size).starts_with(':')) return word;
    rest.remove_prefix(size + 1);
    if (!rest.starts_with(':')) return rest;
    rest.remove_prefix(1);
  }
}

}  // namespace

bool is_url_text(std::string_view word) {
  const std::string_view rest = after_protocol(word);
  return rest.size() < word.size() && rest.starts_with("//");
}

std::optional<std::string> file_url_path(std::string_view word) {
  constexpr std::string_view kScheme = "file://";
  if (!word.starts_with(kScheme)) return std::nullopt;
  const fs::path path = word.substr(kScheme.size());
  // On Windows, the slash before the drive in file:///C:/a.pt is no part of the path.
  return (path.relative_path().has_root_name() ? path.relative_path() : path).string();
}

std::string url_text(const fs::path& path) {
  std::string url = path.string();
  std::ranges::replace(url, static_cast<char>(fs::path::preferred_separator), '/');
  return url;
}

bool is_url(const fs::path& path) {
  const std::string url = url_text(path);
  if (!has_url_system()) return is_url_text(url);
  // The parent of memory://a.pt is "memory:", and a name in that is "memory:/b.pt".
  const std::string_view rest = after_protocol(url);
  return rest.size() < url.size() && (rest.empty() || rest.starts_with('/'));
}

FileKind file_kind(const fs::path& path) {
  if (is_url(path)) return url_system(path)->kind(url_text(path));
  std::error_code ignored;
  const fs::file_status status = fs::status(path, ignored);
  if (fs::is_regular_file(status)) return FileKind::file;
  if (fs::is_directory(status)) return FileKind::folder;
  return fs::exists(status) ? FileKind::other : FileKind::missing;
}

std::vector<std::string> list_folder(const fs::path& folder) {
  std::vector<std::string> names;
  std::error_code error;
  if (is_url(folder)) {
    names = url_system(folder)->list(url_text(folder));
  } else {
    for (fs::directory_iterator entry(folder / ".", error);
         entry != fs::directory_iterator() && names.size() <= kMaxMembers; entry.increment(error))
      names.push_back(entry->path().filename().string());
  }
  if (error) fail_system(error.value(), "list", escaped(folder.string()));
  if (names.size() > kMaxMembers)
    fail_limit(escaped(folder.string()), text("it has more than {}", counted(kMaxMembers, "file")));
  std::ranges::sort(names);
  return names;
}

fs::path absolute_path(const fs::path& path) { return is_url(path) ? path : fs::absolute(path); }

fs::path canonical_path(const fs::path& path) {
  std::error_code ignored;
  return is_url(path) ? (path / "").lexically_normal() : fs::canonical(path, ignored);
}

bool same_file(const fs::path& a, const fs::path& b) {
  if (a.empty() || b.empty()) return false;
  std::error_code ignored;
  return is_url(a) || is_url(b) ? canonical_path(a) == canonical_path(b) : fs::equivalent(a, b, ignored);
}

}  // namespace ferry::detail

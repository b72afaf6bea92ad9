#include <algorithm>

#include "base/fail.h"
#include "base/urls.h"
#include "io/stream_writer.h"
#include "ops/html/page.h"

namespace ferry::detail {

void check_page_target(const Document& document, const std::filesystem::path& path) {
  const FileKind kind = file_kind(path);
  if (kind == FileKind::missing) return;
  const auto is_target = [&](const std::filesystem::path& input) { return same_file(path, input); };
  if (is_target(document.origin.file) || std::ranges::any_of(document.parts, is_target)) {
    fail(ErrorKind::argument,
         text("{} is a file of the input, which the page would destroy.", escaped(path.string())),
         "Choose another name, such as devices.html.");
  }
  // Whoever takes --html for a flag names a checkpoint as the output.
  const std::string ending = lowercase(path.extension().string());
  if (std::error_code ignored; ending != ".html" && ending != ".htm" && kind == FileKind::file &&
                               (is_url(path) || !std::filesystem::is_empty(path, ignored))) {
    fail(ErrorKind::argument,
         text("{} exists and is not named as a page is, so it was not replaced.", escaped(path.string())),
         "Choose a name that ends in .html, or one that is not taken.");
  }
}

void write_page(const std::string& html, const std::filesystem::path& path) {
  until_uploaded([&] {
    StreamWriter writer(create_file(path, true));
    writer.write(std::as_bytes(std::span(html)));
    writer.commit();
  });
}

}  // namespace ferry::detail

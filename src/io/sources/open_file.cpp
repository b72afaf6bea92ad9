#include "base/text.h"
#include "io/source.h"
#include "io/sources/file_source.h"
#include "io/sources/spool.h"
#include "io/sources/url_source.h"

namespace ferry::detail {

SourcePtr open_file(const std::filesystem::path& path) {
  if (is_url(path)) return url_source(path);
  const std::string name = escaped(path.string());
  os::InputFile input = os::open_input(path, name);
  if (input.size) return file_source(name, std::move(input.file), *input.size);
  return spool(name, [&](std::span<std::byte> out) { return os::read(input.file, std::nullopt, out, name); });
}

}  // namespace ferry::detail

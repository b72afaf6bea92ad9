#include "base/text.h"
#include "io/source.h"
#include "io/sources/file_source.h"
#include "io/sources/spool.h"

namespace ferry::detail {

SourcePtr open_file(const std::filesystem::path& path) {
  const std::string name = escaped(path.string());
  os::InputFile input = os::open_input(path, name);
  if (input.size) return file_source(name, std::move(input.file), *input.size);
  return spool(name, [&](std::span<std::byte> out) { return os::read(input.file, std::nullopt, out, name); });
}

}  // namespace ferry::detail

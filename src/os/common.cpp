// The parts of os.h that are the same on every system.
#include <random>

#include "base/fail.h"
#include "os/os.h"

namespace ferry::detail::os {

std::string hidden_name() {
  std::random_device random;
  return text(".ferry-{:08x}{:08x}.tmp", random(), random());
}

void refuse_null_byte(const std::filesystem::path& path, std::string_view name) {
  if (path.string().find('\0') == std::string::npos) return;
  fail(ErrorKind::argument, text("{} is not a file name, since it holds a null byte.", name),
       "Give a path without one.");
}

void refuse_shared_stream(std::string_view name) {
  fail(ErrorKind::unsupported, text("{} is a pipe or a device, which several processes cannot write.", name),
       "Give the path of a regular file.");
}

}  // namespace ferry::detail::os

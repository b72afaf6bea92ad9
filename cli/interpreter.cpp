#include "interpreter.h"

#include <filesystem>
#include <vector>

#include "base/fail.h"
#include "os/os.h"

namespace ferry::cli {
namespace {

// The working folder is taken off the path, so that nothing in it can stand in for a package.
constexpr std::string_view kStartCommand = R"(import sys
sys.path[:] = filter(None, sys.path)
try:
    from tensorferry._io.remote.command import main
except ImportError as error:
    sys.stderr.write("ferry: URLs need the Python package, which %s cannot import (%s).\n  {}\n"
                     % (sys.executable, error))
    sys.exit({})
main()
)";

constexpr std::string_view kInstallRemote =
    "Run pip install 'tensorferry[remote]', or set FERRY_PYTHON to a Python that has it.";

}  // namespace

std::string environment_python() {
  if (const std::string_view named = detail::os::environment("FERRY_PYTHON"); !named.empty())
    return std::string(named);
  // On Windows, only a virtual environment has Python in the folder of the commands.
  for (const char* const name : {"python3", "python.exe", "../python.exe"}) {
    const std::filesystem::path beside = detail::os::own_program().replace_filename(name);
    if (beside.has_root_path() && std::filesystem::exists(beside)) return beside.lexically_normal().string();
  }
  return detail::os::implementation() == "windows" ? "python" : "python3";
}

void restart_with_urls(std::span<const std::string_view> words, int status_on_error) {
  std::vector<std::string> line{environment_python(), "-c",
                                detail::text(kStartCommand, kInstallRemote, status_on_error)};
  line.insert(line.end(), words.begin(), words.end());
  const std::error_code error = detail::os::replace_process(line, {});
  detail::fail(ErrorKind::unsupported,
               detail::text("URLs need Python, and {} cannot be started: {}.", detail::escaped(line[0]),
                            error.message()),
               kInstallRemote);
}

}  // namespace ferry::cli

#include "command.h"
#include "os/os.h"

int main(int argc, char** argv) {
  const std::vector<std::string> typed = ferry::detail::os::command_words({argv, argv + argc});
  const std::vector<std::string_view> words(typed.begin(), typed.end());
  return static_cast<int>(ferry::cli::run_ferry(words));
}

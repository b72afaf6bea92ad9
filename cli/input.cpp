#include "input.h"

#include <set>

#include "terminal.h"

namespace ferry::cli {

std::filesystem::path input_path(const std::string& operand) {
  return operand == "-" ? "/dev/stdin" : operand;
}

Checkpoint open_for_reading(const std::string& file) {
  Checkpoint checkpoint = Checkpoint::open(input_path(file));
  print_new_warnings(checkpoint);
  return checkpoint;
}

void print_new_warnings(const Checkpoint& checkpoint) {
  static std::set<std::string> printed;
  for (const std::string& warning : checkpoint.warnings()) {
    if (printed.insert(warning).second) print_warning(warning);
  }
}

}  // namespace ferry::cli

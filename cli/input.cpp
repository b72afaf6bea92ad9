#include "input.h"

#include "terminal.h"

namespace ferry::cli {

std::filesystem::path input_path(const std::string& operand) {
  return operand == "-" ? "/dev/stdin" : operand;
}

Checkpoint open_for_reading(const std::string& file) {
  Checkpoint checkpoint = Checkpoint::open(input_path(file));
  for (const std::string& warning : checkpoint.warnings()) print_warning(warning);
  return checkpoint;
}

}  // namespace ferry::cli

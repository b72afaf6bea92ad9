#include "input.h"

#include <algorithm>
#include <set>

#include "base/urls.h"
#include "terminal.h"

namespace ferry::cli {
namespace {

bool is_remote(const std::string& word) { return detail::is_url_text(word) && !detail::file_url_path(word); }

}  // namespace

bool names_a_url(const Arguments& arguments) {
  return std::ranges::any_of(arguments.operands, is_remote) ||
         std::ranges::any_of(arguments.values("--restore-frozen"), is_remote) ||
         is_remote(arguments.value("--output").value_or("")) ||
         is_remote(arguments.value("--html").value_or(""));
}

std::filesystem::path file_path(const std::string& word) {
  if (is_remote(word)) return detail::url_system(word)->add(word);
  return detail::file_url_path(word).value_or(word);
}

std::filesystem::path input_path(const std::string& operand) {
  return operand == "-" ? "/dev/stdin" : file_path(operand);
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

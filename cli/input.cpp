#include "input.h"

#include "base/text.h"
#include "formats/formats.h"
#include "terminal.h"

namespace ferry::cli {

std::filesystem::path input_path(const std::string& operand) {
  return operand == "-" ? "/dev/stdin" : operand;
}

detail::Document open_for_reading(const std::string& file) {
  detail::Document document = detail::open_document(input_path(file));
  if (document.trailing_bytes > 0) {
    print_warning(
        detail::text("{} has {} after its checkpoint, probably a second save to the same file. That is not "
                     "listed or checked.",
                     document.name, detail::human_size(document.trailing_bytes)));
  }
  return document;
}

}  // namespace ferry::cli

// Lists a program's code in a form that can be compared. It leaves out what depends on the process that saved
// the program, such as stack traces and the numbers in mangled names, and sets the devices apart.
#pragma once

#include <string>
#include <vector>

#include "graph/program.h"

namespace ferry::detail {

struct CodeLine {
  std::string place;  ///< See code_path().
  std::string text;
  std::vector<Device> devices{};
};

/// A unit is a class or a function, one list of an exported graph, or an opaque record.
struct CodeUnit {
  std::string name;             ///< The same unit of another program has the same name.
  std::vector<CodeLine> lines;  ///< There is at least one.
};

/// `program` is the document's own, or that of a file within it. It verifies every record that it lists.
[[nodiscard]] std::vector<CodeUnit> list_code(const Document& document, const Program& program);

}  // namespace ferry::detail

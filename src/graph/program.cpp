#include "graph/program.h"

#include "graph/values.h"

namespace ferry::detail {

Device current_device(const Document& document, const Patch& patch) {
  if (patch.storage != kNoStorage) return document.storages[patch.storage].device;
  if (document.graph.is(patch.node, Kind::tensor)) return device_of(document, patch.node);
  return as_device(document.graph, patch.node).value_or(patch.saved);
}

std::vector<const Document*> programs_in(const Document& document) {
  std::vector<const Document*> programs;
  if (document.program) programs.push_back(&document);
  for (const NestedFile& file : document.nested) {
    if (file.opened && file.opened->program) programs.push_back(file.opened.get());
  }
  return programs;
}

std::vector<DeviceBinding> bindings_in(const Document& document) {
  std::vector<DeviceBinding> bindings;
  for (const Document* file : programs_in(document)) {
    for (const DeviceBinding& binding : file->program->bindings) {
      bindings.push_back(binding);
      if (file != &document) bindings.back().path += " of " + file->name;
    }
  }
  return bindings;
}

std::string_view program_noun(const Document& document) {
  return document.format == Format::pt2 ? "an exported program" : "a TorchScript program";
}

}  // namespace ferry::detail

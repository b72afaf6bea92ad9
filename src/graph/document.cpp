#include "graph/document.h"

#include "base/text.h"

namespace ferry::detail {

std::string_view to_string(Format format) {
  switch (format) {
    case Format::torch_zip: return "torch-zip";
    case Format::torch_legacy: return "torch-legacy";
    case Format::torchscript: return "torchscript";
    case Format::pt2: return "pt2";
    case Format::pickle: return "pickle";
    case Format::safetensors: return "safetensors";
    case Format::hf_index: return "hf-index";
    case Format::dcp: return "dcp";
    case Format::joblib: return "joblib";
    case Format::collection: return "collection";
    case Format::in_memory: return "in-memory";
  }
  return {};
}

void PickleVocabulary::merge(const PickleVocabulary& other) {
  for (std::size_t op = 0; op < opcodes.size(); ++op) opcodes.at(op) = opcodes.at(op) || other.opcodes.at(op);
  globals.insert(other.globals.begin(), other.globals.end());
  is_legacy = is_legacy || other.is_legacy;
  is_misplaced = is_misplaced || other.is_misplaced;
}

std::vector<StorageId> gathered_inputs(const Document& document, StorageId storage) {
  std::vector<StorageId> inputs;
  while (storage != kNoStorage && (storage = document.storages[storage].gathered_from) != kNoStorage)
    inputs.push_back(storage);
  return inputs;
}

std::vector<std::string> unexamined_parts(const Document& document) {
  std::vector<std::string> parts = document.unexamined;
  for (const std::string& name : document.origin.companions)
    parts.push_back(escaped(name) + " (not the weights)");
  if (document.trailing_bytes > 0)
    parts.push_back(text("the last {} (perhaps another save)", counted(document.trailing_bytes, "byte")));
  return parts;
}

std::vector<std::string> input_warnings(const Document& document) {
  std::vector<std::string> warnings = document.warnings;
  if (document.trailing_bytes == 0) return warnings;
  warnings.push_back(
      text("{} holds {}, perhaps another save. A second save in one file is not read, listed or checked.",
           document.name, counted(document.trailing_bytes, "more byte")));
  return warnings;
}

}  // namespace ferry::detail

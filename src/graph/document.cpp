#include "graph/document.h"

namespace ferry::detail {

std::string_view to_string(Format format) {
  switch (format) {
    case Format::torch_zip: return "torch-zip";
    case Format::torch_legacy: return "torch-legacy";
    case Format::torchscript: return "torchscript";
    case Format::pickle: return "pickle";
    case Format::safetensors: return "safetensors";
    case Format::hf_index: return "hf-index";
    case Format::dcp: return "dcp";
  }
  return {};
}

}  // namespace ferry::detail

#include "ops/quantization_scales.h"

#include <set>

#include "inventory/names.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

/// These come from fp8 and NVFP4 checkpoints, compressed-tensors, bitsandbytes, torchao and ComfyUI.
bool is_surely_scale(std::string_view name) {
  return name.ends_with("scale_inv") || name.ends_with("weight_scale") ||
         is_among(name, {"weight_scale_2", "weight_global_scale", "input_global_scale", "k_scale", "v_scale",
                         "kv_scale", "absmax", "nested_absmax", "quant_map", "nested_quant_map", "SCB",
                         "scales_and_zeros", "scale_weight", "_amax"});
}

/// Ordinary models have such names too, as in `norm.scale` and `logit_scale`.
bool may_be_scale(std::string_view name) {
  return has_word(name, {"scale", "scales", "zero", "zeros"}) || is_among(name, {"biases", "_shift"});
}

bool shows_quantization(std::string_view name, const Tensor& tensor) {
  if (name.ends_with("zero_point") || tensor.kind == TensorKind::quantized) return true;
  if (is_castable(tensor.dtype) || tensor.dtype == DType::boolean) return false;
  return item_size(tensor.dtype) == 1 || has_word(name, {"weight", "qweight", "qzeros", "qdata", "codes"});
}

}  // namespace

std::vector<EntryId> find_quantization_scales(const Outline& outline) {
  const Graph& graph = outline.document().graph;
  const auto module_of = [&](const Entry& entry) {
    const Entry& parent = outline[entry.parent];
    const bool is_member = is_among(parent.segment.text, {"_parameters", "_buffers"});
    const std::string_view key = entry.segment.text;
    return std::pair(is_member ? parent.parent : entry.parent,
                     key.substr(0, key.size() - last_part(key).size()));
  };
  std::set<std::pair<EntryId, std::string_view>> quantized_modules;
  std::vector<EntryId> scales;
  for (EntryId id = 1; id < outline.size(); ++id) {
    const Entry& entry = outline[id];
    if (!graph.is(entry.node, Kind::tensor) || entry.segment.type != Segment::Type::name) continue;
    const Tensor& tensor = graph.tensor(entry.node);
    const std::string_view name = last_part(entry.segment.text);
    if (shows_quantization(name, tensor)) quantized_modules.insert(module_of(entry));
    if (is_castable(tensor.dtype) && (is_surely_scale(name) || may_be_scale(name))) scales.push_back(id);
  }
  std::erase_if(scales, [&](EntryId id) {
    return !is_surely_scale(last_part(outline[id].segment.text)) &&
           !quantized_modules.contains(module_of(outline[id]));
  });
  return scales;
}

}  // namespace ferry::detail

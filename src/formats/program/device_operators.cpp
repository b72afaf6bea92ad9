#include "formats/program/device_operators.h"

#include <algorithm>
#include <array>

#include "base/text.h"

namespace ferry::detail {
namespace {

// Each is the start of an operator's name, without PyTorch's own namespace.
constexpr auto kCudaOperators = std::to_array<std::string_view>({"cudnn_convolution",
                                                                 "cudnn_batch_norm",
                                                                 "_cudnn_rnn",
                                                                 "miopen_",
                                                                 "_flash_attention_forward",
                                                                 "_efficient_attention_forward",
                                                                 "_scaled_dot_product_efficient_attention",
                                                                 "_scaled_dot_product_cudnn_attention",
                                                                 "_scaled_dot_product_flash_attention.",
                                                                 "_thnn_fused_",
                                                                 "cuda.synchronize",
                                                                 "cuda.current_stream",
                                                                 "cuda.default_stream",
                                                                 "cuda.set_stream",
                                                                 "cuda._set_device",
                                                                 "cuda._current_device",
                                                                 "pin_memory.",
                                                                 "_pin_memory.",
                                                                 "tensorrt.execute_engine",
                                                                 "higher_order.triton_kernel_wrapper"});
constexpr auto kCpuOperators =
    std::to_array<std::string_view>({"quantized.linear", "quantized.conv", "prepacked.", "mkldnn_prepacked.",
                                     "mkldnn.", "to_mkldnn", "_scaled_dot_product_flash_attention_for_cpu"});
constexpr auto kPackedClasses =
    std::to_array<std::string_view>({"quantized.", "rnn.", "xnnpack.", "mkldnn."});

bool take_prefix(std::string_view& name, std::string_view prefix) {
  const bool found = name.starts_with(prefix);
  if (found) name.remove_prefix(prefix.size());
  return found;
}

/// A start that ends in a dot also matches a name that ends there.
bool starts_with_any(std::string_view name, std::span<const std::string_view> starts) {
  return std::ranges::any_of(starts, [name](std::string_view start) {
    return name.starts_with(start) || (start.ends_with('.') && name == start.substr(0, start.size() - 1));
  });
}

}  // namespace

std::optional<OperatorDevice> operator_device(std::string_view name) {
  if (take_prefix(name, "__torch__.torch.classes.")) {
    if (!starts_with_any(name, kPackedClasses)) return std::nullopt;
    return OperatorDevice{Device(), "weights that are packed"};
  }
  const bool in_torch = take_prefix(name, "torch.");
  if (!take_prefix(name, "ops.") && !in_torch) return std::nullopt;
  take_prefix(name, "aten.");
  const bool needs_cuda = starts_with_any(name, kCudaOperators);
  if (!needs_cuda && !starts_with_any(name, kCpuOperators)) return std::nullopt;
  return OperatorDevice{Device::from_tag(needs_cuda ? "cuda" : "cpu"),
                        text("the operator {}, which is only", escaped(name.substr(0, 64)))};
}

}  // namespace ferry::detail

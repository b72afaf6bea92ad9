// Decides which mixes of devices an operator accepts, by the rules of ATen's CUDA kernels.
//
// Most kernels have a generated check, which wants every tensor on one device. The elementwise ones leave
// that to TensorIterator, which takes a CPU tensor with no dimensions for a number. A few move an argument
// themselves. `device_check: NoCheck` in PyTorch's native_functions.yaml marks the last two kinds.
#include <ATen/core/op_registration/adaption.h>

#include <algorithm>
#include <initializer_list>

#include "backend.h"
#include "fallback.h"

namespace ferry::sim {
namespace {

bool is_among(std::string_view name, std::initializer_list<std::string_view> names) {
  return std::ranges::find(names, name) != names.end();
}

/// Returns an operator's name without its namespace, and without the underscore of its in-place form.
std::string_view base_name(const c10::OperatorHandle& op) {
  std::string_view name = op.schema().name();
  name.remove_prefix(name.rfind(':') + 1);
  if (name.ends_with('_') && !name.ends_with("__")) name.remove_suffix(1);
  return name;
}

bool has_generated_check(const c10::OperatorHandle& op) {
  const std::string_view name = base_name(op);
  if (is_among(name, {"clamp", "clamp_min", "clamp_max", "gcd", "lcm", "logaddexp", "logaddexp2", "igamma",
                      "igammac", "nextafter", "equal"}))
    return true;
  return !op.hasTag(at::Tag::pointwise) && !name.starts_with("_fused_") &&
         !is_among(name, {"eq", "ne", "ge", "gt", "le", "lt", "copysign", "heaviside", "floor_divide", "rsub",
                          "__irshift__", "where", "mse_loss", "smooth_l1_loss", "masked_fill", "fill",
                          "_index_put_impl", "bernoulli"});
}

/// Returns true if the kernel moves this argument, or reads its one value, wherever it is.
bool may_be_anywhere(const c10::OperatorHandle& op, const c10::Argument& argument, const at::Tensor& tensor) {
  const std::string_view name = base_name(op);
  if (name == "_index_put_impl")
    return argument.name() == "indices" || (argument.name() == "values" && tensor.dim() == 0);
  if (name == "bernoulli") return argument.name() == "p";
  if (is_among(name, {"fill", "index_fill", "masked_fill"})) return argument.name() == "value";
  return name == "is_set_to";
}

bool counts_as_number(const c10::OperatorHandle& op, const c10::Argument& argument,
                      const at::Tensor& tensor) {
  if (!tensor.is_cpu() || tensor.dim() != 0 || is_written(argument) || argument.name() == "mask")
    return false;
  // The rules of another library's kernel are not known, and the generated check leaves out keywords.
  return op.operator_name().getNamespace() != "aten" || argument.kwarg_only() || !has_generated_check(op);
}

/// The indices of `x[indices]` may be on the CPU, but not on some other device than `x`.
void check_indices(const c10::IValue& indices, const at::Tensor& indexed) {
  for_each_tensor(indices, [&](const at::Tensor& index) {
    TORCH_CHECK(index.is_cpu() || index.device() == indexed.device(),
                "indices should be either on cpu or on the same device as the indexed tensor (",
                indexed.device(), ")");
  });
}

/// Throws in the words that CUDA's kernel would use, since people search for them.
[[noreturn]] void fail_mix(const c10::OperatorHandle& op, const c10::Argument& argument,
                           const at::Tensor& first, const at::Tensor& other) {
  const std::string_view name = base_name(op);
  if (simulates_cuda() && name.ends_with("convolution") && first.is_cpu() != other.is_cpu()) {
    TORCH_CHECK(false, "Input type (", first.toString(), ") and ", argument.name(), " type (",
                other.toString(), ") should be the same");
  }
  if (simulates_cuda() && has_generated_check(op)) {
    const std::string method = c10::str("wrapper_CUDA_", op.schema().overload_name(), "_", name);
    c10::impl::common_device_check_failure(first.device(), other, method.c_str(), argument.name().c_str());
  }
  const std::string place = c10::str(" (when checking argument for argument ", argument.name(), " in method ",
                                     op.schema().name(), ")");
  TORCH_CHECK(false, "Expected all tensors to be on the same device, but found at least two devices, ",
              first.device(), " and ", other.device(), "!", simulates_cuda() ? "" : place);
}

}  // namespace

bool are_on_one_device(std::span<const c10::IValue> arguments) {
  std::optional<c10::Device> common;
  bool same = true;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (!common) common = tensor.device();
      same = same && tensor.device() == common;
    });
  }
  return same;
}

void check_devices(const c10::OperatorHandle& op, std::span<const c10::IValue> arguments) {
  if (are_on_one_device(arguments)) return;
  at::Tensor first;
  for (std::size_t i = 0; i < arguments.size(); ++i) {
    const c10::Argument& argument = op.schema().arguments()[i];
    if (argument.name() == "indices" && is_among(base_name(op), {"index", "_unsafe_index"})) {
      check_indices(arguments[i], arguments[0].toTensor());
      continue;
    }
    for_each_tensor(arguments[i], [&](const at::Tensor& tensor) {
      if (may_be_anywhere(op, argument, tensor) || counts_as_number(op, argument, tensor)) return;
      if (!first.defined()) first = tensor;
      if (tensor.device() != first.device()) fail_mix(op, argument, first, tensor);
    });
  }
}

}  // namespace ferry::sim

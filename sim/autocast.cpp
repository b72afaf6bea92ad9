// Implements autocast for `sim`, with CUDA's lists of operators. One boxed kernel per policy compiles far
// faster than PyTorch's typed wrapper per operator.
#include <ATen/autocast_mode.h>

#include <span>

#include "backend.h"
#include "fallback.h"

namespace ferry::sim {
namespace {

constexpr c10::DeviceType kSim = c10::DeviceType::PrivateUse1;
constexpr c10::DispatchKey kAutocastKey = c10::DispatchKey::AutocastPrivateUse1;

enum class Policy : std::uint8_t { lower, full, full_result, widest };

bool is_eligible(const at::Tensor& tensor) { return at::autocast::is_eligible(tensor, kSim); }

at::ScalarType target_dtype(Policy policy, std::span<const c10::IValue> arguments) {
  at::ScalarType dtype = policy == Policy::full ? at::kFloat : at::autocast::get_autocast_dtype(kSim);
  if (policy != Policy::widest) return dtype;
  for (const c10::IValue& value : arguments) {
    for_each_tensor(value, [&](const at::Tensor& tensor) {
      if (is_eligible(tensor) && tensor.scalar_type() != dtype) dtype = at::kFloat;
    });
  }
  return dtype;
}

template <Policy policy>
void cast_and_call(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const c10::impl::ExcludeDispatchKeyGuard no_autocast(kAutocastKey);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  if (policy == Policy::full_result) {
    const std::optional<int> index = op.schema().argumentIndexWithName("dtype");
    c10::IValue* const dtype = index ? &arguments[static_cast<std::size_t>(*index)] : nullptr;
    if (dtype != nullptr && dtype->isNone() && is_eligible(arguments[0].toTensor())) *dtype = at::kFloat;
  } else {
    const at::ScalarType dtype = target_dtype(policy, arguments);
    for (c10::IValue& value : arguments) {
      map_tensors(value,
                  [&](const at::Tensor& tensor) { return at::autocast::cached_cast(dtype, tensor, kSim); });
    }
  }
  op.callBoxed(stack);
}

void refuse_cross_entropy(const c10::OperatorHandle& /*op*/, torch::jit::Stack* /*stack*/) {
  TORCH_CHECK(
      false,
      "torch.nn.functional.binary_cross_entropy and torch.nn.BCELoss are unsafe to autocast, as on CUDA. ",
      "Use binary_cross_entropy_with_logits or BCEWithLogitsLoss.");
}

template <Policy policy>
void add(torch::Library& aten, std::initializer_list<const char*> names) {
  for (const char* name : names)
    aten.impl(name, torch::CppFunction::makeFromBoxedFunction<cast_and_call<policy>>());
}

}  // namespace

#define FERRY_NAME(op, ...) #op __VA_OPT__("." #__VA_ARGS__),
#define FERRY_SECOND(function, name, ...) name,

void register_autocast() {
  library("_", kAutocastKey).fallback(torch::CppFunction::makeFallthrough());
  torch::Library& aten = library("aten", kAutocastKey);
  // NOLINTBEGIN(bugprone-suspicious-missing-comma): an overload's name is joined to its operator's.
  add<Policy::lower>(aten, {AT_FORALL_LOWER_PRECISION_FP(FERRY_NAME)});
  add<Policy::full>(aten, {AT_FORALL_FP32(FERRY_NAME)});
  add<Policy::full>(aten, {AT_FORALL_DIFFERENT_REDISPATCH_SIGNATURE(FERRY_SECOND)});
  add<Policy::full_result>(aten, {AT_FORALL_FP32_SET_OPT_DTYPE(FERRY_NAME)});
  // NOLINTEND(bugprone-suspicious-missing-comma)
  add<Policy::widest>(aten, {AT_FORALL_PROMOTE(FERRY_NAME)});
  aten.impl("binary_cross_entropy", torch::CppFunction::makeFromBoxedFunction<refuse_cross_entropy>());
}

}  // namespace ferry::sim

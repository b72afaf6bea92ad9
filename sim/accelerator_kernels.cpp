// Implements the operators that PyTorch's layers call only on an accelerator, and that have no CPU kernel.
// Each is made of other operators.
#include <ATen/Context.h>
#include <ATen/SDPBackend.h>
#include <ATen/TensorOperators.h>
#include <ATen/native/transformers/attention.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention_native.h>

#include <limits>
#include <utility>
#include <vector>

#include "backend.h"
#include "fallback.h"

namespace ferry::sim {
namespace {

using at::Tensor;
using OptionalTensor = std::optional<Tensor>;

bool is_given(const OptionalTensor& tensor) { return tensor && tensor->defined(); }

// The recurrent cells are registered above autograd, which therefore sees their steps and needs no backward
// kernels.

std::vector<Tensor> gates(const Tensor& products, const OptionalTensor& bias, std::int64_t count) {
  return (is_given(bias) ? products + *bias : products).chunk(count, 1);
}

std::tuple<Tensor, Tensor, Tensor> lstm_cell(const Tensor& input, const Tensor& hidden, const Tensor& cell,
                                             const OptionalTensor& input_bias,
                                             const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> x = gates(input, input_bias, 4);
  const std::vector<Tensor> h = gates(hidden, hidden_bias, 4);
  Tensor next = (x[1] + h[1]).sigmoid() * cell + (x[0] + h[0]).sigmoid() * (x[2] + h[2]).tanh();
  return {(x[3] + h[3]).sigmoid() * next.tanh(), next, input.new_empty({0})};
}

std::tuple<Tensor, Tensor> gru_cell(const Tensor& input, const Tensor& hidden, const Tensor& state,
                                    const OptionalTensor& input_bias, const OptionalTensor& hidden_bias) {
  const std::vector<Tensor> x = gates(input, input_bias, 3);
  const std::vector<Tensor> h = gates(hidden, hidden_bias, 3);
  const Tensor candidate = (x[2] + (x[0] + h[0]).sigmoid() * h[2]).tanh();
  return {candidate + (x[1] + h[1]).sigmoid() * (state - candidate), input.new_empty({0})};
}

// Attention takes the kernel that the CPU would take, so that the results match the CPU's bit for bit.

std::int64_t cpu_attention_choice(const Tensor& query, const Tensor& key, const Tensor& value,
                                  const OptionalTensor& mask, double dropout, bool causal,
                                  std::optional<double> scale, bool grouped) {
  // A program that allows only CUDA's fused kernels might leave the CPU with none.
  if (simulates_cuda() && !at::globalContext().userEnabledMathSDP())
    return static_cast<std::int64_t>(at::SDPBackend::math);
  return at::_fused_sdp_choice(query, key, value, mask, dropout, causal, scale, grouped);
}

std::int64_t plain_attention_choice(const Tensor& /*query*/, const Tensor& /*key*/, const Tensor& /*value*/,
                                    const OptionalTensor& /*mask*/, double /*dropout*/, bool /*causal*/,
                                    std::optional<double> /*scale*/, bool /*grouped*/) {
  return static_cast<std::int64_t>(at::SDPBackend::math);
}

/// For a CUDA tensor, PyTorch's own function takes the choice of flash attention to mean CUDA's kernel.
Tensor cuda_attention(const Tensor& query, const Tensor& key, const Tensor& value, const OptionalTensor& mask,
                      double dropout, bool causal, std::optional<double> scale, bool grouped) {
  const bool is_valid = query.dim() == 4 && query.dtype() == key.dtype() && query.dtype() == value.dtype() &&
                        query.device() == key.device() && query.device() == value.device() &&
                        (!is_given(mask) || (mask->device() == query.device() && !causal));
  if (!is_valid || query.is_nested() ||
      cpu_attention_choice(query, key, value, mask, dropout, causal, scale, grouped) !=
          static_cast<std::int64_t>(at::SDPBackend::flash_attention))
    return at::native::scaled_dot_product_attention(query, key, value, mask, dropout, causal, scale, grouped);
  OptionalTensor bias = mask;
  if (is_given(mask) && mask->scalar_type() == at::kBool) {
    bias = query.new_zeros_symint(mask->sym_sizes())
               .masked_fill(mask->logical_not(), -std::numeric_limits<double>::infinity());
  }
  return std::get<0>(
      at::_scaled_dot_product_flash_attention_for_cpu(query, key, value, dropout, causal, bias, scale));
}

// Under autocast, CUDA's softmax turns float16 into float32 as it goes, which the CPU's does not.

void softmax(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(3);
  if (std::exchange(arguments[2], false).toBool()) arguments[0] = arguments[0].toTensor().to(at::kFloat);
  run_on_host(op, stack);
}

void softmax_backward(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  const std::span<c10::IValue> arguments = std::span(*stack).last(4);
  const at::ScalarType wanted =
      std::exchange(arguments[3], arguments[0].toTensor().scalar_type()).toScalarType();
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

/// CUDA's histogram takes integers too, which libraries use to count the tokens of each expert.
void histogram(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  c10::IValue& values = std::span(*stack).last(op.schema().arguments().size()).front();
  const at::ScalarType wanted = values.toTensor().scalar_type();
  if (c10::isIntegralType(wanted, false)) values = values.toTensor().to(at::kDouble);
  run_on_host(op, stack);
  stack->back() = stack->back().toTensor().to(wanted);
}

/// Answers a question such as `_use_cudnn_ctc_loss`.
void say_no(const c10::OperatorHandle& op, torch::jit::Stack* stack) {
  torch::jit::drop(*stack, op.schema().arguments().size());
  stack->emplace_back(false);
}

// SyncBatchNorm splits batch normalisation into steps, between which the ranks exchange their statistics.

/// Statistics are kept in at least single precision.
Tensor widened(const Tensor& tensor) {
  return tensor.to(c10::promoteTypes(tensor.scalar_type(), at::kFloat));
}

/// Returns one row for each channel.
Tensor by_channel(const Tensor& tensor) { return widened(tensor).transpose(0, 1).flatten(1); }

/// Shapes one value for each channel so that it broadcasts over `input`.
Tensor spread(const Tensor& values, const Tensor& input) {
  std::vector<std::int64_t> shape(static_cast<std::size_t>(input.dim()), 1);
  shape[1] = -1;
  return values.view(shape);
}

std::tuple<Tensor, Tensor> batch_norm_stats(const Tensor& input, double epsilon) {
  const Tensor rows = by_channel(input);
  return {rows.mean(1), (rows.var(at::IntArrayRef{1}, false) + epsilon).rsqrt()};
}

/// `means` and `inverse_deviations` have a row for each rank, which has seen `counts` values.
std::tuple<Tensor, Tensor> gather_stats(const Tensor& /*input*/, const Tensor& means,
                                        const Tensor& inverse_deviations, const OptionalTensor& running_mean,
                                        const OptionalTensor& running_variance, double momentum,
                                        double epsilon, const Tensor& counts) {
  const Tensor total = widened(counts).sum();
  const Tensor shares = (widened(counts) / total).unsqueeze(1);
  const Tensor mean = (shares * means).sum(0);
  const Tensor variance = (shares * (inverse_deviations.pow(-2) - epsilon + (means - mean).square())).sum(0);
  if (is_given(running_mean)) running_mean->mul_(1 - momentum).add_(mean, momentum);
  if (is_given(running_variance))
    running_variance->mul_(1 - momentum).add_(variance * total / (total - 1), momentum);
  return {mean, (variance + epsilon).rsqrt()};
}

Tensor normalise(const Tensor& input, const OptionalTensor& weight, const OptionalTensor& bias,
                 const Tensor& mean, const Tensor& inverse_deviation, double /*epsilon*/) {
  Tensor result = (input - spread(mean, input)) * spread(inverse_deviation, input);
  if (is_given(weight)) result = result * spread(*weight, input);
  if (is_given(bias)) result = result + spread(*bias, input);
  return result.to(input.scalar_type());
}

std::tuple<Tensor, Tensor, Tensor, Tensor> reduce_gradient(const Tensor& gradient, const Tensor& input,
                                                           const Tensor& mean,
                                                           const Tensor& inverse_deviation,
                                                           const OptionalTensor& weight, bool /*for_input*/,
                                                           bool /*for_weight*/, bool /*for_bias*/) {
  const Tensor sum = by_channel(gradient).sum(1);
  const Tensor centred_sum = by_channel(gradient * (input - spread(mean, input))).sum(1);
  const at::ScalarType dtype = (is_given(weight) ? *weight : sum).scalar_type();
  return {sum, centred_sum, (centred_sum * inverse_deviation).to(dtype), sum.to(dtype, false, true)};
}

Tensor input_gradient(const Tensor& gradient, const Tensor& input, const Tensor& mean,
                      const Tensor& inverse_deviation, const OptionalTensor& weight, const Tensor& sum,
                      const Tensor& centred_sum, const Tensor& counts) {
  const Tensor total = counts.sum();
  const Tensor slope = centred_sum * inverse_deviation.square() / total;
  const Tensor scale = is_given(weight) ? inverse_deviation * *weight : inverse_deviation;
  const Tensor centred = gradient - spread(sum / total, input);
  return ((centred - (input - spread(mean, input)) * spread(slope, input)) * spread(scale, input))
      .to(input.scalar_type());
}

}  // namespace

void register_accelerator_kernels() {
  using Key = c10::DispatchKey;
  for (const Key key : {Key::Dense, Key::AutogradFunctionality}) {
    torch::Library& composite = library("aten", simulated_key(key));
    composite.impl("_thnn_fused_lstm_cell", lstm_cell);
    composite.impl("_thnn_fused_gru_cell", gru_cell);
    if (simulates_cuda()) composite.impl("scaled_dot_product_attention", cuda_attention);
  }
  torch::Library& dense = library("aten", simulated_key(Key::Dense));
  dense.impl("batch_norm_stats", batch_norm_stats);
  dense.impl("batch_norm_gather_stats_with_counts", gather_stats);
  dense.impl("batch_norm_elemt", normalise);
  dense.impl("batch_norm_backward_reduce", reduce_gradient);
  dense.impl("batch_norm_backward_elemt", input_gradient);

  // Generic code calls this stub by device type, bypassing the dispatcher.
  auto& attention_choice = at::native::_fused_sdp_choice_stub;
  if (!simulates_cuda()) return attention_choice.set_privateuse1_dispatch_ptr(cpu_attention_choice);
  attention_choice.set_cuda_dispatch_ptr(plain_attention_choice);

  dense.impl("histc", torch::CppFunction::makeFromBoxedFunction<histogram>());
  for (const std::string name : {"_softmax", "_log_softmax"}) {
    dense.impl(name.c_str(), torch::CppFunction::makeFromBoxedFunction<softmax>());
    dense.impl((name + "_backward_data").c_str(),
               torch::CppFunction::makeFromBoxedFunction<softmax_backward>());
  }
  for (const char* name : {"_use_cudnn_ctc_loss", "_use_cudnn_ctc_loss.Tensor", "_use_miopen_ctc_loss",
                           "_use_miopen_ctc_loss.Tensor"})
    dense.impl(name, torch::CppFunction::makeFromBoxedFunction<say_no>());
}

}  // namespace ferry::sim

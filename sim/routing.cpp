// Chooses the fallback kernel of every operator, and registers it in place of any kernel for a real GPU.
#include <array>
#include <map>
#include <mutex>
#include <utility>
#include <vector>

#include "backend.h"
#include "fallback.h"

namespace ferry::sim {
namespace {

template <auto kernel>
torch::CppFunction boxed() {
  return torch::CppFunction::makeFromBoxedFunction<kernel>();
}

torch::CppFunction host_kernel_for(const std::string& name) {
  // Copies may mix devices, and so may operators that take a nested tensor's sizes, which are on the CPU.
  for (const char* mixed_device_op : {"aten::copy_", "aten::copy_sparse_to_sparse_",
                                      "aten::_nested_view_from_buffer", "aten::_nested_from_padded"}) {
    if (name == mixed_device_op) return boxed<copy_on_host>();
  }
  for (const char* query_op : {"aten::_nested_tensor_size", "aten::_nested_tensor_strides",
                               "aten::_nested_tensor_storage_offsets"}) {
    if (name == query_op) return boxed<describe_on_host>();
  }
  return boxed<run_on_host>();
}

void set_kernel(const c10::OperatorHandle& op, c10::DispatchKey key, torch::CppFunction kernel) {
  const std::string space(op.operator_name().getNamespace().value_or(""));
  library(space, key).impl(c10::toString(op.operator_name()).c_str(), std::move(kernel));
}

/// Routes an operator for one layout, which `functionality` names.
void route(const c10::OperatorHandle& op, c10::DispatchKey functionality) {
  using Key = c10::DispatchKey;
  const Key key = simulated_key(functionality);
  const Key cpu = c10::toRuntimePerBackendFunctionalityKey(functionality, c10::BackendComponent::CPUBit);
  const bool has_real_kernel = op.hasKernelForDispatchKey(key);
  if (op.hasKernelForDispatchKey(cpu)) {
    // The dispatcher prefers an operator's generic decomposition to a backend's fallback, but that is slower
    // than the CPU's kernel and rounds differently.
    if (simulates_cuda() || !has_real_kernel) set_kernel(op, key, host_kernel_for(op.schema().name()));
  } else if (!simulates_cuda() || !has_real_kernel) {
    return;
  } else if (op.hasKernelForDispatchKey(Key::CompositeImplicitAutograd)) {
    // The derivative of the real kernel would be a real kernel too, so autograd has to see the steps.
    set_kernel(op, key, boxed<decompose>());
    if (functionality == Key::Dense) set_kernel(op, Key::AutogradCUDA, boxed<decompose>());
  } else if (op.hasKernelForDispatchKey(Key::CompositeExplicitAutograd)) {
    set_kernel(op, key, boxed<run_on_host_or_decompose>());
  } else {
    set_kernel(op, key, boxed<run_on_host>());
  }
}

constexpr std::array kLayouts{c10::DispatchKey::Dense, c10::DispatchKey::Sparse, c10::DispatchKey::SparseCsr,
                              c10::DispatchKey::NestedTensor};

/// A kernel that was registered from Python is made of other operators, and so works as it is. The dispatcher
/// tells where a kernel came from only in its description of the operator.
bool has_compiled_cuda_kernel(const c10::OperatorHandle& op) {
  if (!op.hasKernelForDispatchKey(c10::DispatchKey::CUDA)) return false;
  const std::string state = op.dumpState();
  const std::size_t start = state.find("\nCUDA: ") + 1;
  const std::string origin = state.substr(start, state.find(" :: ", start) - start);
  return origin.find(".py:") == std::string::npos && origin.find("/dev/null") == std::string::npos;
}

/// Collects the operators as libraries define them. Their kernels follow later, and nothing can be registered
/// from within this call.
struct NewOperators final : c10::OpRegistrationListener {
  void onOperatorRegistered(const c10::OperatorHandle& op) override {
    if (op.operator_name().getNamespace() == "aten") return;
    const std::scoped_lock lock(mutex);
    names.push_back(op.operator_name());
  }
  void onOperatorDeregistered(const c10::OperatorHandle& /*op*/) override {}

  std::vector<c10::OperatorName> take() {
    const std::scoped_lock lock(mutex);
    return std::exchange(names, {});
  }

  std::mutex mutex;
  std::vector<c10::OperatorName> names;
};

NewOperators* new_operators = nullptr;  // The dispatcher owns it.

/// Silences PyTorch's warning that a kernel is replaced, for as long as it lives.
class ReplacingKernels {
  struct Silent final : c10::WarningHandler {
    void process(const c10::Warning& /*warning*/) override {}
  } handler_;
  c10::WarningUtils::WarningHandlerGuard guard_{&handler_};
};

}  // namespace

torch::Library& library(const std::string& space, c10::DispatchKey key) {
  // Registrations last as long as their library, so these are never destroyed.
  static auto& libraries = *new std::map<std::pair<std::string, c10::DispatchKey>, torch::Library>;
  return libraries.try_emplace({space, key}, torch::Library::IMPL, space, key, __FILE__, __LINE__)
      .first->second;
}

void register_kernels() {
  const ReplacingKernels quiet;
  c10::Dispatcher& dispatcher = c10::Dispatcher::singleton();
  const c10::DispatchKey quantized = simulated_key(c10::DispatchKey::Quantized);
  for (const c10::OperatorName& name : dispatcher.getAllOpNames()) {
    const std::optional<c10::OperatorHandle> op = dispatcher.findSchema(name);
    if (!op) continue;
    if (simulates_cuda() && op->hasKernelForDispatchKey(quantized))
      set_kernel(*op, quantized, boxed<refuse>());
    if (name.getNamespace() != "aten") continue;
    for (const c10::DispatchKey layout : kLayouts) route(*op, layout);
  }
  for (const c10::DispatchKey layout : kLayouts)
    library("_", simulated_key(layout)).fallback(boxed<run_on_host>());
  register_basic_kernels();
  register_accelerator_kernels();
  if (!simulates_cuda()) return;

  auto listener = std::make_unique<NewOperators>();
  new_operators = listener.get();
  // The listener is first told of the operators that exist, and stays for as long as its handle.
  static const auto* const handle =
      new c10::RegistrationHandleRAII(dispatcher.addRegistrationListener(std::move(listener)));
  (void)handle;
  route_new_operators(false);
}

void route_new_operators(bool has_device_code) {
  static std::mutex mutex;
  const std::scoped_lock lock(mutex);
  const ReplacingKernels quiet;
  for (const c10::OperatorName& name : new_operators->take()) {
    const std::optional<c10::OperatorHandle> op = c10::Dispatcher::singleton().findSchema(name);
    if (!op) continue;
    if (name.getNamespace() == "c10d") {
      // This key comes just before CUDA's, whose kernel only passes the call to a process group.
      set_kernel(*op, c10::DispatchKey::BackendSelect, boxed<communicate_on_host>());
    } else if (has_device_code && !op->hasKernelForDispatchKey(c10::DispatchKey::CPU)) {
      set_kernel(*op, c10::DispatchKey::CUDA, boxed<refuse>());
    } else if (has_compiled_cuda_kernel(*op)) {
      for (const c10::DispatchKey layout : kLayouts) route(*op, layout);
    }
  }
}

}  // namespace ferry::sim

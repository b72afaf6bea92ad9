#include "tensorferry/torch/audit.h"

#include <set>
#include <stdexcept>
#include <unordered_map>

#include "bridge.h"
#include "inventory/strays.h"
#include "load/device_errors.h"
#include "module_tree.h"
#include "optimizers.h"
#include "script_module.h"

namespace ferry {
namespace detail {
namespace {

class Auditor {
 public:
  Inventory run(torch::nn::Module& module, const torch::optim::Optimizer* optimizer) {
    const std::vector<TreeModule> modules = module_tree(module);
    for (const TreeModule& owner : modules) {
      const std::string name = owner.prefix.substr(modules[owner.parent].prefix.size());
      const ScopeId scope =
          name.empty() ? 0 : tree_.add_live_submodule(static_cast<ScopeId>(owner.parent), name);
      for_each_own_tensor(owner, [&](const std::string& path, Role role, const at::Tensor& tensor) {
        add(path, role, tensor, scope);
        if (role == Role::parameter && tensor.is_leaf() && tensor.grad().defined())
          add_companion(path + "/grad", Role::gradient, tensor.grad(), tensor);
      });
    }
    if (optimizer != nullptr) {
      for_each_state_tensor(
          *optimizer, [&](const std::string& path, const at::Tensor& tensor, const at::Tensor& parameter) {
            add_companion("optimizer/" + path, Role::optimizer_state, tensor, parameter);
          });
    }
    mark_strays(inventory_.tensors, tree_);
    return std::move(inventory_);
  }

  Inventory run(const ScriptContents& contents) {
    for (std::size_t i = 1; i < contents.modules.size(); ++i)
      tree_.add_live_submodule(static_cast<ScopeId>(contents.modules[i].parent), contents.modules[i].name);
    for (const auto* values : {&contents.attributes, &contents.constants}) {
      for (const ScriptValue& held : *values) {
        if (!held.value.isTensor()) continue;
        const at::Tensor& tensor = held.value.toTensor();
        // A trace keeps Python's numbers as scalars on the CPU, which mix with tensors on any device.
        const bool is_number = values == &contents.constants && tensor.dim() == 0 && tensor.is_cpu();
        const auto scope = static_cast<ScopeId>(held.module);
        add(held.path, is_number ? Role::bookkeeping : held.role, tensor, scope);
        inventory_.tensors.back().saved = held.role != Role::unregistered;
        if (held.role == Role::parameter && tensor.is_leaf() && tensor.grad().defined())
          add_companion(held.path + "/grad", Role::gradient, tensor.grad(), tensor);
      }
    }
    mark_strays(inventory_.tensors, tree_);
    return std::move(inventory_);
  }

 private:
  void add(const std::string& path, Role role, const at::Tensor& tensor, ScopeId scope) {
    rows_.try_emplace(tensor.unsafeGetTensorImpl(), inventory_.tensors.size());
    tree_.of_row.push_back(scope);
    TensorRow& row = inventory_.tensors.emplace_back();
    row.path = path;
    row.role = role;
    row.saved = role != Role::unregistered && role != Role::gradient;
    row.kind = tensor.is_meta()                  ? TensorKind::meta
               : tensor.is_nested()              ? TensorKind::nested
               : tensor.is_quantized()           ? TensorKind::quantized
               : tensor.layout() != at::kStrided ? TensorKind::sparse
                                                 : TensorKind::dense;
    row.dtype = from_torch(tensor.scalar_type());
    if (!tensor.is_nested()) row.shape = tensor.sizes().vec();
    row.device = from_torch(tensor.device());
    row.nbytes = static_cast<std::uint64_t>(tensor.numel()) * tensor.itemsize();
    if (!tensor.has_storage() || tensor.is_meta()) return;
    row.storage =
        storages_.try_emplace(tensor.storage().unsafeGetStorageImpl(), storages_.size()).first->second;
    row.storage_nbytes = tensor.storage().nbytes();
  }

  void add_companion(const std::string& path, Role role, const at::Tensor& tensor,
                     const at::Tensor& parameter) {
    if (const auto row = rows_.find(parameter.unsafeGetTensorImpl()); row != rows_.end())
      tree_.companions.emplace_back(inventory_.tensors.size(), row->second);
    add(path, role, tensor, 0);
  }

  Inventory inventory_;
  ScopeTree tree_;
  std::unordered_map<const void*, std::size_t> rows_;
  std::unordered_map<const void*, std::uint32_t> storages_;
};

std::string stray_lines(const Inventory& inventory) {
  std::string lines;
  for (const TensorRow& row : inventory.tensors) {
    if (!row.belongs_on) continue;
    lines += c10::str("\n  ", row.path, " (", to_string(row.dtype), " ", c10::IntArrayRef(row.shape),
                      ") is on ", row.device.str(), ", but belongs on ", row.belongs_on->str());
  }
  return lines;
}

/// Returns a line for each place that names a device on which the module has no weights.
std::string foreign_device_lines(const ScriptContents& contents, const Inventory& inventory) {
  const bool has_parameters = std::ranges::count(inventory.tensors, Role::parameter, &TensorRow::role) > 0;
  std::set<std::string> homes;
  for (const TensorRow& row : inventory.tensors) {
    if (row.belongs_on || (has_parameters ? row.role != Role::parameter : row.role == Role::bookkeeping))
      continue;
    homes.insert({row.device.str(), std::string(row.device.type())});
  }
  std::set<std::string> lines;
  for (const auto* values : {&contents.attributes, &contents.constants}) {
    for (const ScriptValue& held : *values) {
      if (held.value.isDevice() && !homes.contains(held.value.toDevice().str()))
        lines.insert(c10::str("\n  ", held.path, " names ", held.value.toDevice()));
    }
  }
  std::string joined;
  for (const std::string& line : lines) joined += line;
  return joined;
}

}  // namespace
}  // namespace detail

Inventory audit(torch::nn::Module& module, const torch::optim::Optimizer* optimizer) {
  return detail::Auditor().run(module, optimizer);
}

void add_strays(c10::Error& error, torch::nn::Module& module,
                const torch::optim::Optimizer* optimizer) noexcept {
  try {
    if (!detail::is_device_mismatch(error.msg())) return;
    const std::string strays = detail::stray_lines(audit(module, optimizer));
    error.add_context(strays.empty() ? "tensorferry found no stray in the model, so look at the inputs and "
                                       "at members that are not tracked"
                                     : "tensorferry found strays:" + strays +
                                           "\n  Move the model and its optimizer with ferry::to");
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller's error matters more than its explanation.
  }
}

Inventory audit(const torch::jit::Module& module) {
  return detail::Auditor().run(detail::script_contents(module));
}

void add_strays(std::exception& error, const torch::jit::Module& module) noexcept {
  try {
    if (!detail::is_device_mismatch(error.what())) return;
    const detail::ScriptContents contents = detail::script_contents(module);
    const Inventory inventory = detail::Auditor().run(contents);
    const std::string found =
        detail::stray_lines(inventory) + detail::foreign_device_lines(contents, inventory);
    const std::string note =
        found.empty()
            ? "tensorferry found no stray in the model's attributes or code, so look at the inputs"
            : "tensorferry found strays:" + found + "\n  Move the model and its code with ferry::to";
    if (auto* own = dynamic_cast<c10::Error*>(&error)) own->add_context(note);
    // Assigning to the base keeps the exception's own type.
    else if (auto* plain = dynamic_cast<std::runtime_error*>(&error))
      *plain = std::runtime_error(c10::str(error.what(), "\n", note));
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller's error matters more than its explanation.
  }
}

}  // namespace ferry

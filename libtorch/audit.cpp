#include "tensorferry/torch/audit.h"

#include <unordered_map>

#include "bridge.h"
#include "inventory/strays.h"
#include "load/device_errors.h"
#include "module_tree.h"
#include "optimizers.h"

namespace ferry {
namespace detail {
namespace {

class Auditor {
 public:
  Inventory run(torch::nn::Module& module, const torch::optim::Optimizer* optimizer) {
    const std::vector<TreeModule> modules = module_tree(module);
    for (const TreeModule& owner : modules) {
      const std::string name = owner.prefix.substr(modules[owner.parent].prefix.size());
      const ScopeId scope = name.empty() ? 0 : tree_.add_submodule(static_cast<ScopeId>(owner.parent), name);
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

}  // namespace
}  // namespace detail

Inventory audit(torch::nn::Module& module, const torch::optim::Optimizer* optimizer) {
  return detail::Auditor().run(module, optimizer);
}

void add_strays(c10::Error& error, torch::nn::Module& module,
                const torch::optim::Optimizer* optimizer) noexcept {
  try {
    if (!detail::is_device_mismatch(error.msg())) return;
    std::string strays;
    for (const TensorRow& row : audit(module, optimizer).tensors) {
      if (!row.belongs_on) continue;
      strays += c10::str("\n  ", row.path, " (", to_string(row.dtype), " ", c10::IntArrayRef(row.shape),
                         ") is on ", row.device.str(), ", but belongs on ", row.belongs_on->str());
    }
    error.add_context(strays.empty() ? "tensorferry found no stray in the model, so look at the inputs and "
                                       "at members that are not tracked"
                                     : "tensorferry found strays:" + strays +
                                           "\n  Move the model and its optimizer with ferry::to");
  } catch (...) {  // NOLINT(bugprone-empty-catch): the caller's error matters more than its explanation.
  }
}

}  // namespace ferry

#include "module_tree.h"

#include "base/fail.h"
#include "bridge.h"
#include "graph/path.h"

namespace ferry {

std::string detail::key_path(const std::string& key) {
  std::string path;
  detail::append_segment(path, detail::Segment::name(key));
  return path;
}

std::string TensorVisitor::join(const std::string& path, const std::string& name) {
  return path + '/' + detail::key_path(name);
}

void detail::MovableAccess::visit_tracked(MovableBase& module, const std::string& prefix,
                                          const TensorVisitor::Callback& callback) {
  for (const auto& [name, visit] : module.tracked_)
    visit(module, TensorVisitor(callback, key_path(prefix + name)));
}

namespace detail {

std::vector<TreeModule> module_tree(torch::nn::Module& root) {
  std::vector<TreeModule> tree;
  std::vector<TreeModule> pending{{&root, "", 0}};
  while (!pending.empty()) {
    const TreeModule& next = tree.emplace_back(std::move(pending.back()));
    pending.pop_back();
    const auto children = next.module->named_children().items();
    for (std::size_t i = children.size(); i-- > 0;) {
      const auto& child = children[i];
      if (child.value())
        pending.push_back({child.value().get(), next.prefix + child.key() + '.', tree.size() - 1});
    }
  }
  return tree;
}

void for_each_own_tensor(const TreeModule& owner,
                         const std::function<void(const std::string&, Role, at::Tensor&)>& visit) {
  for (auto& item : owner.module->named_parameters(false))
    visit(key_path(owner.prefix + item.key()), Role::parameter, item.value());
  for (auto& item : owner.module->named_buffers(false))
    visit(key_path(owner.prefix + item.key()), Role::buffer, item.value());
  if (auto* movable = dynamic_cast<MovableBase*>(owner.module)) {
    MovableAccess::visit_tracked(*movable, owner.prefix, [&](const std::string& path, at::Tensor& tensor) {
      visit(path, Role::unregistered, tensor);
    });
  }
}

NamedTensors state_tensors(const torch::nn::Module& module) {
  NamedTensors tensors;
  for (const TreeModule& owner : module_tree(const_cast<torch::nn::Module&>(module))) {
    for (const auto& named : {owner.module->named_parameters(false), owner.module->named_buffers(false)}) {
      for (const auto& item : named) tensors.emplace_back(owner.prefix + item.key(), item.value());
    }
  }
  return tensors;
}

void require_memory(const std::string& key, const at::Tensor& tensor) {
  if (tensor.is_meta()) {
    fail(ErrorKind::unsupported,
         "the module's " + escaped(key) + " is on meta, where LibTorch cannot give it memory.",
         "Build the module on a real device.");
  }
  if (is_dense(tensor) && tensor.numel() > 0 && tensor.storage().nbytes() == 0) {
    fail(ErrorKind::unsupported, "the module's " + escaped(key) + " has no memory: its storage was freed.",
         "Give it memory first, or exclude it.");
  }
}

}  // namespace detail
}  // namespace ferry

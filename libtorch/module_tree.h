// The modules of a model, and the tensors that each holds.
#pragma once

#include <string>
#include <unordered_set>
#include <vector>

#include "tensorferry/inventory.h"
#include "tensorferry/torch/move.h"

namespace ferry::detail {

/// What the rest of the library needs of a Movable's private side.
struct MovableAccess {
  static void visit_tracked(MovableBase& module, const std::string& prefix,
                            const TensorVisitor::Callback& callback);
  static void notify(MovableBase& module, const MoveOptions& options);
};

struct TreeModule {
  torch::nn::Module* module;
  std::string prefix;  ///< "" or "decoder.".
  std::size_t parent;  ///< Its index. The root is its own parent.
};

/// Parents first. A shared module is there once for each of its names. Unlike `named_modules()`, this works
/// on a module that no shared_ptr owns.
[[nodiscard]] std::vector<TreeModule> module_tree(torch::nn::Module& root);

/// Calls `visit(path, role, tensor)` for the module's own parameters, buffers and tracked tensors.
void for_each_own_tensor(const TreeModule& owner,
                         const std::function<void(const std::string&, Role, at::Tensor&)>& visit);

/// Moves the tensors of just these modules, except those whose TensorImpl is `staying`, and calls no hook.
void move_tensors(const std::vector<TreeModule>& owners, const MoveOptions& options,
                  const std::unordered_set<const void*>& staying = {});

}  // namespace ferry::detail

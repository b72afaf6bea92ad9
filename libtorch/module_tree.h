// Lists the modules of a model, and the tensors that each of them holds.
#pragma once

#include <string>
#include <unordered_set>
#include <utility>
#include <vector>

#include "tensorferry/inventory.h"
#include "tensorferry/torch/move.h"

namespace ferry::detail {

/// Gives the rest of the library access to a Movable's private members.
struct MovableAccess {
  static void visit_tracked(MovableBase& module, const std::string& prefix,
                            const TensorVisitor::Callback& callback);
  static void notify(MovableBase& module, const MoveOptions& options);
};

struct TreeModule {
  torch::nn::Module* module;
  std::string prefix;  ///< The module's keys start with this, such as "" or "decoder.".
  std::size_t parent;  ///< This is an index into the tree. The root is its own parent.
};

/// Lists parents before their children. A shared module is listed once for each of its names. Unlike
/// `named_modules()`, this works on a module that no shared_ptr owns.
[[nodiscard]] std::vector<TreeModule> module_tree(torch::nn::Module& root);

/// Calls `visit(path, role, tensor)` for the module's own parameters, buffers and tracked tensors.
void for_each_own_tensor(const TreeModule& owner,
                         const std::function<void(const std::string&, Role, at::Tensor&)>& visit);

using NamedTensors = std::vector<std::pair<std::string, at::Tensor>>;

/// Returns the path segment for a key of a state dict.
[[nodiscard]] std::string key_path(const std::string& key);

/// Returns the parameters and buffers under their keys, in the order of Python's `state_dict()`.
[[nodiscard]] NamedTensors state_tensors(const torch::nn::Module& module);

/// Throws if the module's tensor `key` has no memory, which could then be neither read nor written.
void require_memory(const std::string& key, const at::Tensor& tensor);

/// Moves the tensors of these modules alone, except those whose TensorImpl is in `staying`. It calls no hook.
void move_tensors(const std::vector<TreeModule>& owners, const MoveOptions& options,
                  const std::unordered_set<const void*>& staying = {});

/// Gives each tensor its new data in place, or throws and changes none.
void move_in_place(const NamedTensors& tensors, const MoveOptions& options);

}  // namespace ferry::detail

#include "tensorferry/torch/move.h"

#include <map>
#include <unordered_set>

#include "base/fail.h"
#include "module_tree.h"
#include "optimizers.h"

namespace ferry {
namespace detail {
namespace {

at::Tensor converted(const at::Tensor& tensor, const MoveOptions& options) {
  const c10::ScalarType dtype =
      tensor.is_floating_point() ? options.dtype.value_or(tensor.scalar_type()) : tensor.scalar_type();
  return tensor.to(options.device.value_or(tensor.device()), dtype, options.non_blocking);
}

/// Tensors are handles, and get their new data in place as under `Module::to`, so all that holds one follows.
class TensorMoves {
 public:
  explicit TensorMoves(const MoveOptions& options) : options_(options) {}

  /// Makes the new values, and changes nothing. `tensor` has to last until commit() if it is not a leaf.
  void add(const std::string& path, at::Tensor& tensor) {
    if (tensor.is_leaf()) return add_leaf(path, tensor);
    const bool is_view =
        tensor.is_view() && tensor._base().is_leaf() && tensor._base().dtype() == tensor.dtype();
    // Its base may have been moved already, by the module that owns that.
    const at::Tensor base = is_view ? at::Tensor(tensor._base()) : at::Tensor();
    if (is_view) add_leaf(path, base);
    const at::Tensor values = converted(tensor.detach(), options_);
    if (values.device() == tensor.device() && values.dtype() == tensor.dtype()) return;
    if (is_view && base.is_non_overlapping_and_dense() && base.storage_offset() == 0) {
      views_.emplace_back(&tensor, base);
      return;
    }
    TORCH_WARN(path,
               " was computed from parameters and cannot be rebuilt, so it is now a constant. Compute it in "
               "on_move.");
    constants_.emplace_back(&tensor, values);
  }

  void commit() {
    for (const auto& [tensor, values] : leaves_) tensor.set_data(values);
    for (const auto& [tensor, values] : constants_) *tensor = values;
    const at::AutoGradMode with_grad(true);
    for (const auto& [view, base] : views_)
      *view = base.as_strided(view->sizes(), view->strides(), view->storage_offset());
  }

 private:
  void add_leaf(const std::string& path, const at::Tensor& tensor) {
    if (!seen_.insert(tensor.unsafeGetTensorImpl()).second) return;
    const at::Tensor values = shared_values(tensor.detach());
    if (!at::_has_compatible_shallow_copy_type(tensor, values)) {
      fail(ErrorKind::unsupported,
           c10::str("LibTorch cannot move ", path, " from ", tensor.device(), " to ", values.device(),
                    " in place."),
           "Nothing is changed. Build the module on a real device.");
    }
    leaves_.emplace_back(tensor, values);
    if (tensor.requires_grad() && tensor.grad().defined() && tensor.grad().is_leaf())
      add_leaf(path + "/grad", tensor.grad());
  }

  /// Two tensors that are the same view of one storage are tied too.
  at::Tensor shared_values(const at::Tensor& tensor) {
    if (tensor.layout() != at::kStrided || tensor.is_conj() || tensor.is_neg())
      return converted(tensor, options_);
    at::Tensor& values = tied_[{tensor.storage().unsafeGetStorageImpl(), tensor.storage_offset(),
                                tensor.scalar_type(), tensor.sizes().vec(), tensor.strides().vec()}];
    if (!values.defined()) values = converted(tensor, options_);
    return values;
  }

  using Sizes = std::vector<std::int64_t>;

  MoveOptions options_;
  std::unordered_set<const void*> seen_;
  std::map<std::tuple<const void*, std::int64_t, c10::ScalarType, Sizes, Sizes>, at::Tensor> tied_;
  std::vector<std::pair<at::Tensor, at::Tensor>> leaves_;
  std::vector<std::pair<at::Tensor*, at::Tensor>> constants_;
  std::vector<std::pair<at::Tensor*, at::Tensor>> views_;
};

/// What `Movable::to` does once its children have moved themselves.
void move_one(Movable& module, const MoveOptions& options) {
  move_tensors({{&module, "", 0}}, options);
  MovableAccess::notify(module, options);
}

}  // namespace

void move_tensors(const std::vector<TreeModule>& owners, const MoveOptions& options,
                  const std::unordered_set<const void*>& staying) {
  if (options.dtype && !c10::isFloatingType(*options.dtype)) {
    fail(ErrorKind::argument, c10::str(*options.dtype, " is not a floating point type."),
         "Only floats are cast, as to torch::kBFloat16.");
  }
  TensorMoves moves(options);
  for (const TreeModule& owner : owners) {
    for_each_own_tensor(owner, [&](const std::string& path, Role role, at::Tensor& tensor) {
      if (staying.contains(tensor.unsafeGetTensorImpl())) return;
      if (role == Role::unregistered || tensor.is_leaf()) return moves.add(path, tensor);
      tensor.set_data(
          converted(tensor.detach(), options));  // A buffer with a history. Its handle here is a copy.
    });
  }
  if (options.optimizer != nullptr) {
    for_each_state_tensor(*options.optimizer,
                          [&](const std::string& path, at::Tensor& tensor, const at::Tensor& /*parameter*/) {
                            moves.add(path, tensor);
                          });
  }
  moves.commit();
}

}  // namespace detail

at::Tensor Move::operator()(const at::Tensor& tensor) const {
  return tensor.defined() ? detail::converted(tensor, asked_) : tensor;
}

void MovableAccess::notify(Movable& module, const MoveOptions& options) {
  if (options.device) module.device_ = at::empty({0}, *options.device).device();  // With its index.
  module.dtype_ = options.dtype.value_or(module.dtype_);
  module.on_move(Move(options.device ? module.device_ : module.device(), module.dtype(), options));
}

void Movable::to(torch::Device device, torch::Dtype dtype, bool non_blocking) {
  for (const auto& child : children()) child->to(device, dtype, non_blocking);
  detail::move_one(*this, {.device = device, .dtype = dtype, .non_blocking = non_blocking});
}

void Movable::to(torch::Dtype dtype, bool non_blocking) {
  for (const auto& child : children()) child->to(dtype, non_blocking);
  detail::move_one(*this, {.dtype = dtype, .non_blocking = non_blocking});
}

void Movable::to(torch::Device device, bool non_blocking) {
  for (const auto& child : children()) child->to(device, non_blocking);
  detail::move_one(*this, {.device = device, .non_blocking = non_blocking});
}

c10::Device Movable::device() const {
  for (const auto& tensors : {parameters(), buffers()}) {
    if (!tensors.empty()) return tensors.front().device();
  }
  return device_;
}

c10::ScalarType Movable::dtype() const {
  for (const auto& tensors : {parameters(), buffers()}) {
    const auto found = std::ranges::find_if(tensors, &at::Tensor::is_floating_point);
    if (found != tensors.end()) return found->scalar_type();
  }
  return dtype_;
}

void to(torch::nn::Module& module, const MoveOptions& options) {
  const std::vector<detail::TreeModule> tree = detail::module_tree(module);
  detail::move_tensors(tree, options);
  std::unordered_set<Movable*> notified;
  for (auto owner = tree.rbegin(); owner != tree.rend(); ++owner) {
    auto* movable = dynamic_cast<Movable*>(owner->module);
    if (movable != nullptr && notified.insert(movable).second) MovableAccess::notify(*movable, options);
  }
}

}  // namespace ferry

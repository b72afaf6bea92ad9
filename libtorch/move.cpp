#include "tensorferry/torch/move.h"

#include <torch/nn/modules/rnn.h>

#include <map>
#include <unordered_map>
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

/// Returns true if a converted copy of `base` has the same layout, so that a view of one fits the other.
bool keeps_layout(const at::TensorBase& base) {
  return base.is_non_overlapping_and_dense() && base.storage_offset() == 0;
}

/// Finds or makes the tensor of a clone that corresponds to each tensor of the original module.
class ClonedTensors {
 public:
  ClonedTensors(const torch::nn::Module& module, const torch::nn::Module& clone,
                std::optional<c10::Device> device)
      : device_(device) {
    pair_up(module.parameters(), clone.parameters());
    pair_up(module.buffers(), clone.buffers());
  }

  at::Tensor of(const at::Tensor& tensor) {
    at::Tensor& copy = clones_[tensor.unsafeGetTensorImpl()];
    if (copy.defined()) return copy;
    if (tensor.is_view() && keeps_layout(tensor._base()) && tensor._base().dtype() == tensor.dtype()) {
      if (const auto base = clones_.find(tensor._base().unsafeGetTensorImpl()); base != clones_.end()) {
        const at::AutoGradMode mode(!tensor.is_leaf());
        return copy = base->second.as_strided(tensor.sizes(), tensor.strides(), tensor.storage_offset());
      }
    }
    copy = tensor.detach().to(device_.value_or(tensor.device()), tensor.scalar_type(), false, true);
    return copy.set_requires_grad(tensor.is_leaf() && tensor.requires_grad());
  }

 private:
  void pair_up(const std::vector<at::Tensor>& ours, const std::vector<at::Tensor>& theirs) {
    for (std::size_t i = 0; i < ours.size(); ++i)
      clones_.emplace(ours[i].unsafeGetTensorImpl(), theirs.at(i));
  }

  std::optional<c10::Device> device_;
  std::unordered_map<const void*, at::Tensor> clones_;
};

/// Gives tensors their new data in place, as `Module::to` does, so every handle to one sees the move.
class TensorMoves {
 public:
  explicit TensorMoves(const MoveOptions& options) : options_(options) {
    if (options.dtype && !c10::isFloatingType(*options.dtype)) {
      fail(ErrorKind::argument, c10::str(*options.dtype, " is not a floating point type."),
           "Only floats are cast, as to torch::kBFloat16.");
    }
  }

  /// Makes the new values, and changes nothing. If `tensor` is not a leaf, it has to live until commit().
  void add(const std::string& path, at::Tensor& tensor) {
    if (tensor.is_leaf()) return add_in_place(path, tensor);
    const bool is_view =
        tensor.is_view() && tensor._base().is_leaf() && tensor._base().is_complex() == tensor.is_complex();
    // The module that owns the base may have moved it already.
    const at::Tensor base = is_view ? at::Tensor(tensor._base()) : at::Tensor();
    if (is_view) add_in_place(path, base);
    const at::Tensor values = converted(tensor.detach(), options_);
    if (values.device() == tensor.device() && values.dtype() == tensor.dtype()) return;
    if (is_view && keeps_layout(base)) {
      views_.emplace_back(&tensor, base);
      return;
    }
    TORCH_WARN(path,
               " was computed from parameters and cannot be rebuilt, so it is now a constant. Compute it in "
               "on_move.");
    constants_.emplace_back(&tensor, values);
  }

  /// Moves the optimizer's state too, and then puts every new value in place.
  void commit() {
    if (options_.optimizer != nullptr) {
      for_each_state_tensor(*options_.optimizer, [&](const std::string& path, at::Tensor& tensor,
                                                     const at::Tensor& /*parameter*/) { add(path, tensor); });
    }
    for (const auto& [tensor, values] : leaves_) tensor.set_data(values);
    for (const auto& [tensor, values] : constants_) *tensor = values;
    const at::AutoGradMode with_grad(true);
    for (const auto& [view, base] : views_)
      *view = base.as_strided(view->sizes(), view->strides(), view->storage_offset());
  }

  void add_in_place(const std::string& path, const at::Tensor& tensor) {
    if (!seen_.insert(tensor.unsafeGetTensorImpl()).second) return;
    const at::Tensor values = shared_values(tensor.detach());
    if (!at::_has_compatible_shallow_copy_type(tensor, values)) {
      fail(ErrorKind::unsupported,
           c10::str("LibTorch cannot move ", path, " from ", tensor.device(), " to ", values.device(),
                    " in place."),
           "Nothing is changed. Build the module on a real device.");
    }
    leaves_.emplace_back(tensor, values);
    if (tensor.is_leaf() && tensor.grad().defined() && tensor.grad().is_leaf())
      add_in_place(path + "/grad", tensor.grad());
  }

 private:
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

/// cuDNN needs a recurrent module's weights in one block, and without that it warns and copies them at every
/// call.
template <typename... Recurrent>
void flatten_parameters_of(torch::nn::Module& module) {
  const auto flatten = [](auto* recurrent) {
    if (recurrent != nullptr) recurrent->flatten_parameters();
  };
  (flatten(module.as<Recurrent>()), ...);
}

}  // namespace

void move_tensors(const std::vector<TreeModule>& owners, const MoveOptions& options,
                  const std::unordered_set<const void*>& staying) {
  TensorMoves moves(options);
  for (const TreeModule& owner : owners) {
    for_each_own_tensor(owner, [&](const std::string& path, Role role, at::Tensor& tensor) {
      if (staying.contains(tensor.unsafeGetTensorImpl())) return;
      // A buffer may have an autograd history, but its handle here is a copy, so it can only change in place.
      role == Role::unregistered ? moves.add(path, tensor) : moves.add_in_place(path, tensor);
    });
  }
  moves.commit();
  for (const TreeModule& owner : owners)
    flatten_parameters_of<torch::nn::RNN, torch::nn::LSTM, torch::nn::GRU>(*owner.module);
}

void move_in_place(const NamedTensors& tensors, const MoveOptions& options) {
  TensorMoves moves(options);
  for (const auto& [path, tensor] : tensors) moves.add_in_place(path, tensor);
  moves.commit();
}

}  // namespace detail

at::Tensor Move::operator()(const at::Tensor& tensor) const {
  return tensor.defined() ? detail::converted(tensor, asked_) : tensor;
}

void detail::MovableAccess::notify(MovableBase& module, const MoveOptions& options) {
  if (options.device) module.device_ = at::empty({0}, *options.device).device();  // This adds the index.
  module.dtype_ = options.dtype.value_or(module.dtype_);
  module.on_move(Move(options.device ? module.device_ : module.device(), module.dtype(), options));
}

void MovableBase::finish_move(const MoveOptions& options) {
  detail::move_tensors({{&dynamic_cast<torch::nn::Module&>(*this), "", 0}}, options);
  detail::MovableAccess::notify(*this, options);
}

void MovableBase::finish_clone(torch::nn::Module& clone, const std::optional<c10::Device>& device) const {
  std::map<std::string, const at::Tensor*> originals;
  detail::MovableAccess::visit_tracked(
      const_cast<MovableBase&>(*this), "",
      [&](const std::string& path, at::Tensor& tensor) { originals.emplace(path, &tensor); });
  detail::ClonedTensors cloned(dynamic_cast<const torch::nn::Module&>(*this), clone, device);
  auto& movable = dynamic_cast<MovableBase&>(clone);
  detail::MovableAccess::visit_tracked(movable, "", [&](const std::string& path, at::Tensor& tensor) {
    const auto original = originals.find(path);
    if (original == originals.end()) {  // reset() added it.
      tensor = tensor.to(device.value_or(tensor.device()));
    } else if (original->second != &tensor) {
      tensor = cloned.of(*original->second);
    }
  });
  if (device) detail::MovableAccess::notify(movable, {.device = device});
}

c10::Device MovableBase::device() const {
  const auto& module = dynamic_cast<const torch::nn::Module&>(*this);
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    if (!tensors.empty()) return tensors.front().device();
  }
  return device_;
}

c10::ScalarType MovableBase::dtype() const {
  const auto& module = dynamic_cast<const torch::nn::Module&>(*this);
  for (const auto& tensors : {module.parameters(), module.buffers()}) {
    const auto found = std::ranges::find_if(tensors, &at::Tensor::is_floating_point);
    if (found != tensors.end()) return found->scalar_type();
  }
  return dtype_;
}

void to(torch::nn::Module& module, const MoveOptions& options) {
  const std::vector<detail::TreeModule> tree = detail::module_tree(module);
  detail::move_tensors(tree, options);
  std::unordered_set<MovableBase*> notified;
  for (std::size_t i = tree.size(); i-- > 0;) {  // Children come first.
    auto* movable = dynamic_cast<MovableBase*>(tree[i].module);
    if (movable != nullptr && notified.insert(movable).second)
      detail::MovableAccess::notify(*movable, options);
  }
}

}  // namespace ferry

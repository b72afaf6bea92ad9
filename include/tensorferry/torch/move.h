#pragma once

#include <torch/nn/module.h>

#include <concepts>
#include <functional>
#include <map>
#include <memory>
#include <optional>
#include <ranges>
#include <string>
#include <tuple>
#include <utility>

#include "tensorferry/torch/fwd.h"

namespace ferry {

namespace detail {
struct MovableAccess;
}

/// Finds the tensors in a member: a tensor, or an optional, pointer, pair, tuple, range or map of such
/// things. A type of your own takes part by listing its fields:
///
///     struct Normal {
///       at::Tensor loc, scale;
///       void tensors(const ferry::TensorVisitor& visit) { visit("loc", loc); visit("scale", scale); }
///     };
class TensorVisitor {
 public:
  /// Visits the tensors in `member`. `name` becomes the next segment of their paths.
  template <typename T>
  void operator()(const std::string& name, T& member) const {
    TensorVisitor(callback_, join(path_, name)).enter(member);
  }

  /// Visits `member` under this visitor's own path.
  template <typename T>
  void enter(T& member) const {
    if constexpr (std::same_as<T, at::Tensor>) {
      if (member.defined()) callback_(path_, member);
    } else if constexpr (requires { member.tensors(*this); }) {
      member.tensors(*this);
    } else if constexpr (requires { typename T::mapped_type; }) {
      for (auto& [key, value] : member) (*this)(c10::str(key), value);
    } else if constexpr (std::ranges::range<T>) {
      std::size_t index = 0;
      for (auto& item : member) (*this)(std::to_string(index++), item);
    } else if constexpr (requires { std::tuple_size<T>::value; }) {
      std::size_t index = 0;
      std::apply([&](auto&... items) { (visit_part(index++, items), ...); }, member);
    } else {
      static_assert(
          requires { *member; }, "give this type a method tensors(const ferry::TensorVisitor&)");
      if (member) enter(*member);
    }
  }

 private:
  friend struct detail::MovableAccess;
  using Callback = std::function<void(const std::string& path, at::Tensor& tensor)>;

  TensorVisitor(const Callback& callback, std::string path) : callback_(callback), path_(std::move(path)) {}

  /// A pair may hold a score or a name beside its tensor.
  template <typename T>
  void visit_part(std::size_t index, T& part) const {
    if constexpr (!std::is_arithmetic_v<T> && !std::is_convertible_v<T&, std::string>)
      (*this)(std::to_string(index), part);
  }

  static std::string join(const std::string& path, const std::string& name);

  const Callback& callback_;
  std::string path_;
};

/// Says where to() moves a module. If the device or the dtype is left out, it stays as it is.
struct MoveOptions {
  std::optional<c10::Device> device{};  ///< This is the new device.
  /// This is the new dtype, which has to be a floating-point type. Only floating-point tensors are cast.
  std::optional<c10::ScalarType> dtype{};
  /// The state of this optimizer moves too. It has to be an SGD, Adam, AdamW or RMSprop.
  torch::optim::Optimizer* optimizer = nullptr;
  bool non_blocking = false;  ///< If true, copies may be asynchronous, as in `Tensor::to`.
};

/// Describes a move that has happened. MovableBase::on_move() receives it.
class Move {
 public:
  /// Converts a tensor in the same way as the module's tensors were converted.
  [[nodiscard]] at::Tensor operator()(const at::Tensor& tensor) const;

  c10::Device device;     ///< The module is now on this device.
  c10::ScalarType dtype;  ///< Its floating-point tensors now have this type.

 private:
  friend struct detail::MovableAccess;

  Move(c10::Device now_on, c10::ScalarType now_as, MoveOptions asked)
      : device(now_on), dtype(now_as), asked_(asked) {}

  MoveOptions asked_;
};

/// Holds the members that every Movable has. Derive from Movable or BasicMovable, not from this class.
class MovableBase {
 public:
  /// The destructor is virtual, because this is a base class.
  virtual ~MovableBase() = default;

  /// Returns the device of the first parameter or buffer. For a module without any, it returns the device
  /// that the module was last moved to, which is at first the CPU.
  [[nodiscard]] c10::Device device() const;
  /// Returns the dtype of the first floating-point parameter or buffer. For a module without any, it returns
  /// the dtype that the module was last cast to, which is at first the default dtype.
  [[nodiscard]] c10::ScalarType dtype() const;

 protected:
  /// This is called after each move, when the module's tensors, its tracked members and its children have
  /// moved.
  virtual void on_move(const Move& /*move*/) {}

  /// Makes a member follow every move: `track("best_images", &Decoder::best_images)`. It takes a pointer to a
  /// member, since that stays valid in a copy of the module.
  template <typename Self, typename T>
  void track(const std::string& name, T Self::*member) {
    tracked_[name] = [member](MovableBase& self, const TensorVisitor& visitor) {
      visitor.enter(dynamic_cast<Self&>(self).*member);
    };
  }

 private:
  friend struct detail::MovableAccess;
  template <typename Base>
  friend class BasicMovable;

  /// Moves the module's own tensors, once its children have moved themselves, and calls the hook.
  void finish_move(const MoveOptions& options);
  /// Gives a fresh clone its own copies of the tracked tensors.
  void finish_clone(torch::nn::Module& clone, const std::optional<c10::Device>& device) const;

  std::map<std::string, std::function<void(MovableBase&, const TensorVisitor&)>> tracked_;
  c10::Device device_ = c10::kCPU;
  c10::ScalarType dtype_ = c10::get_default_dtype_as_scalartype();
};

/// Adds the behaviour of Movable to another kind of module, as in
/// `BasicMovable<torch::nn::Cloneable<Decoder>>`.
template <typename Base>
class BasicMovable : public Base, public MovableBase {
 public:
  // It has the constructors of its base.
  using Base::Base;

  /// Moves and casts the module with its children and its tracked members, and then calls on_move().
  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(device, dtype, non_blocking);
    finish_move({.device = device, .dtype = dtype, .non_blocking = non_blocking});
  }
  /// Casts the module with its children and its tracked members, and then calls on_move().
  void to(torch::Dtype dtype, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(dtype, non_blocking);
    finish_move({.dtype = dtype, .non_blocking = non_blocking});
  }
  /// Moves the module with its children and its tracked members, and then calls on_move().
  void to(torch::Device device, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(device, non_blocking);
    finish_move({.device = device, .non_blocking = non_blocking});
  }

  /// Returns a deep copy of the module, which needs `Base` to be a `torch::nn::Cloneable`. Tracked tensors
  /// are copied, except those behind a pointer that the clone shares.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<torch::Device>& device = {}) const override {
    std::shared_ptr<torch::nn::Module> copy = Base::clone(device);
    finish_clone(*copy, device);
    return copy;
  }
};

/// This is the base class for a module that has tensors which are neither parameters nor buffers. The members
/// that it passes to MovableBase::track() follow every move, even an ordinary parent's `to()`, and are never
/// saved.
using Movable = BasicMovable<torch::nn::Module>;

/// Moves a module with its gradients, its Movables' members and its optimizer, then calls their hooks.
/// Unlike `Module::to` it leaves integer buffers uncast, and changes nothing if memory runs out. Ties are
/// kept.
///
///     ferry::to(*model, {.device = torch::kCUDA, .optimizer = &optimizer});
void to(torch::nn::Module& module, const MoveOptions& options);

/// Moves a TorchScript module, including what its own `to()` misses: tensors and devices in its attributes,
/// and the constants and devices in its code. Copies that share its code, as those from `deepcopy()` do, see
/// that change too, and none of them may be running. Packed weights cannot be moved or cast, and throw
/// ErrorKind::unsupported.
void to(torch::jit::Module& module, const MoveOptions& options);

}  // namespace ferry

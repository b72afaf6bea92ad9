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

/// Says what to move to. If the device or the dtype is left out, it stays as it is.
struct MoveOptions {
  std::optional<c10::Device> device{};
  std::optional<c10::ScalarType> dtype{};  ///< This must be a floating point type. Only floats are cast.
  torch::optim::Optimizer* optimizer = nullptr;  ///< SGD, Adam, AdamW or RMSprop, whose state moves too.
  bool non_blocking = false;
};

/// Describes a move that has happened.
class Move {
 public:
  /// Converts a tensor in the same way as the module's tensors were converted.
  [[nodiscard]] at::Tensor operator()(const at::Tensor& tensor) const;

  c10::Device device;     ///< The module is now on this device.
  c10::ScalarType dtype;  ///< Its floats now have this type.

 private:
  friend struct detail::MovableAccess;

  Move(c10::Device now_on, c10::ScalarType now_as, MoveOptions asked)
      : device(now_on), dtype(now_as), asked_(asked) {}

  MoveOptions asked_;
};

/// The members that every Movable has. Derive from Movable or BasicMovable, not from this.
class MovableBase {
 public:
  virtual ~MovableBase() = default;

  /// Returns the device of the first parameter or buffer. For a module without any, it returns the device
  /// that the module was last moved to, which is at first the CPU.
  [[nodiscard]] c10::Device device() const;
  /// Returns the dtype of the module's floats, which is found in the same way.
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
  using Base::Base;

  void to(torch::Device device, torch::Dtype dtype, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(device, dtype, non_blocking);
    finish_move({.device = device, .dtype = dtype, .non_blocking = non_blocking});
  }
  void to(torch::Dtype dtype, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(dtype, non_blocking);
    finish_move({.dtype = dtype, .non_blocking = non_blocking});
  }
  void to(torch::Device device, bool non_blocking = false) override {
    for (const auto& child : this->children()) child->to(device, non_blocking);
    finish_move({.device = device, .non_blocking = non_blocking});
  }

  /// This needs a Cloneable base. Tracked tensors are copied, except those behind a pointer that the clone
  /// shares.
  std::shared_ptr<torch::nn::Module> clone(const std::optional<torch::Device>& device = {}) const override {
    std::shared_ptr<torch::nn::Module> copy = Base::clone(device);
    finish_clone(*copy, device);
    return copy;
  }
};

/// A base for modules with members that are neither parameters nor buffers. Those that it tracks follow
/// every move, also through an ordinary parent's `to()`, and are never saved.
using Movable = BasicMovable<torch::nn::Module>;

/// Moves a module with its gradients, its Movables' members and its optimizer, then calls their hooks.
/// Unlike `Module::to` it leaves integer buffers uncast, and changes nothing if memory runs out. Ties are
/// kept.
///
///     ferry::to(*model, {.device = torch::kCUDA, .optimizer = &optimizer});
void to(torch::nn::Module& module, const MoveOptions& options);

/// Moves a TorchScript module with all that its own `to()` misses: tensors and devices in its attributes, and
/// the constants and devices in its code. Copies that share its code, as those of `deepcopy()` do, see that
/// change too, and none may be running. Packed weights cannot move or be cast, and throw
/// ErrorKind::unsupported.
void to(torch::jit::Module& module, const MoveOptions& options);

}  // namespace ferry

// Lists what a TorchScript module holds: the values in its attributes, and the constants in its code.
#pragma once

#include <torch/csrc/jit/api/module.h>

#include <functional>
#include <optional>
#include <string>
#include <vector>

#include "tensorferry/inventory.h"

namespace ferry::detail {

using ScriptObject = c10::intrusive_ptr<c10::ivalue::Object>;

/// Returns the result of an object's `__getstate__`, if its class has that and `__setstate__`. Packed weights
/// can be reached in no other way.
[[nodiscard]] std::optional<c10::IValue> custom_state(const ScriptObject& object);

/// Returns true for an object of a class that is written in C++, as packed weights are.
[[nodiscard]] bool is_native(const ScriptObject& object);

/// Returns the items of a list or a tuple.
[[nodiscard]] c10::ArrayRef<c10::IValue> elements_of(const c10::IValue& value);

struct ScriptValue {
  std::string path{};
  c10::IValue value{};  ///< It is a tensor or a device.
  Role role = Role::unregistered;
  std::size_t module = 0;  ///< This is the position in ScriptContents::modules of the module that holds it.
  bool packed = false;     ///< If true, it is only a copy of a part of packed weights.
};

struct ScriptContents {
  struct Submodule {
    std::string name;
    std::size_t parent;
  };

  std::vector<Submodule> modules;  ///< Parents come before their children, and the root is its own parent.
  std::vector<ScriptObject> objects;
  std::vector<ScriptValue> attributes;
  std::vector<torch::jit::GraphFunction*> functions;  ///< These are the methods, and whatever they call.
  std::vector<torch::jit::Node*> nodes;               ///< These are all the nodes of those functions.
  std::vector<ScriptValue> constants;
};

[[nodiscard]] ScriptContents script_contents(const torch::jit::Module& module);

/// Returns the constants of the code in the order that a saved file would give them.
[[nodiscard]] std::vector<c10::IValue> constants_as_saved(const torch::jit::Module& module);

/// Returns the tensors in a value, with those of any packed weights.
[[nodiscard]] std::vector<at::Tensor> tensors_in(const c10::IValue& value);

}  // namespace ferry::detail

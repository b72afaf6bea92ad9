#include "script_module.h"

#include <torch/csrc/jit/ir/constants.h>
#include <torch/csrc/jit/serialization/python_print.h>

#include <unordered_set>

#include "module_tree.h"

namespace ferry::detail {
namespace {

// NOLINTBEGIN(misc-no-recursion): LibTorch itself walks a module and its graphs recursively.
class ScriptWalk {
 public:
  ScriptContents run(const torch::jit::Module& module) {
    found_.modules.push_back({"", 0});
    add_object(module._ivalue(), "", {});
    // NOLINTNEXTLINE(modernize-loop-convert): walking a function can add others.
    for (std::size_t i = 0; i < found_.functions.size(); ++i) {
      add_block(*found_.functions[i], *found_.functions[i]->graph()->block());
      add_defaults(*found_.functions[i]);
    }
    return std::move(found_);
  }

  std::vector<ScriptValue> list(const c10::IValue& value) {
    add_value(value, {});
    return std::move(found_.attributes);
  }

 private:
  /// `place` has the path and the role that `value` would get.
  void add_value(const c10::IValue& value, ScriptValue place) {
    const auto add_item = [&](const std::string& step, const c10::IValue& item) {
      add_value(item, {place.path + '/' + step, {}, Role::unregistered, place.module, place.packed});
    };
    if (value.isTensor() ? value.toTensor().defined() : value.isDevice()) {
      place.value = value;
      out_->push_back(std::move(place));
    } else if (value.isList() || value.isTuple()) {
      std::size_t index = 0;
      for (const c10::IValue& item : elements_of(value)) add_item(std::to_string(index++), item);
    } else if (value.isGenericDict()) {
      for (const auto& item : value.toGenericDict())
        add_item(key_path(item.key().isString() ? item.key().toStringRef() : c10::str(item.key())),
                 item.value());
    } else if (value.isObject() && is_native(value.toObject())) {
      place.packed = true;
      if (const std::optional<c10::IValue> state = custom_state(value.toObject()))
        add_item("<state>", *state);
    } else if (value.isObject()) {
      add_object(value.toObject(), place.path + '/', place);
    }
  }

  /// A module's members have the dotted keys of a state dict. Those of another object have paths below it.
  void add_object(const ScriptObject& object, const std::string& prefix, const ScriptValue& place) {
    const c10::ClassType& type = *object->type();
    if (!seen_.insert(object.get()).second) return;
    found_.objects.push_back(object);
    for (const auto* functions : {&type.methods(), &type.getForwardHooks(), &type.getForwardPreHooks()}) {
      for (torch::jit::Function* function : *functions) add_function(*function);
    }
    for (std::size_t slot = 0; slot < object->slots().size(); ++slot) {
      const std::string& name = type.getAttributeName(slot);
      const c10::IValue& value = object->getSlot(slot);
      if (value.isModule()) {
        found_.modules.push_back({name, place.module});
        add_object(value.toObject(), prefix + name + '.', {.module = found_.modules.size() - 1});
      } else if (type.is_module()) {
        const Role role = type.is_parameter(slot) ? Role::parameter
                          : type.is_buffer(slot)  ? Role::buffer
                                                  : Role::unregistered;
        add_value(value, {key_path(prefix + name), {}, role, place.module});
      } else {
        add_value(value, {prefix + key_path(name), {}, Role::unregistered, place.module, place.packed});
      }
    }
  }

  void add_function(torch::jit::Function& function) {
    if (!function.isGraphFunction() || !seen_.insert(&function).second) return;
    function.ensure_defined();
    found_.functions.push_back(&torch::jit::toGraphFunction(function));
  }

  void add_block(const torch::jit::GraphFunction& function, torch::jit::Block& block) {
    for (torch::jit::Node* node : block.nodes()) {
      found_.nodes.push_back(node);
      for (torch::jit::Block* inner : node->blocks()) add_block(function, *inner);
      if (node->hasAttribute(c10::attr::Subgraph))
        add_block(function, *node->g(c10::attr::Subgraph)->block());
      if (node->kind() == c10::prim::CallMethod) {
        const auto type = node->input(0)->type()->cast<c10::ClassType>();
        if (torch::jit::Function* method = type ? type->findMethod(node->s(c10::attr::name)) : nullptr)
          add_function(*method);
      }
      if (node->kind() == c10::prim::Constant) add_constant(function, *node);
    }
  }

  /// A tensor that is the default of an argument is a constant too, although no node holds it.
  void add_defaults(const torch::jit::GraphFunction& function) {
    out_ = &found_.constants;
    for (const c10::Argument& argument : function.getSchema().arguments()) {
      const std::optional<c10::IValue>& fallback = argument.default_value();
      if (fallback && fallback->isTensor())
        add_value(*fallback, {c10::str("<constants>/", constant_count_++)});
    }
  }

  void add_constant(const torch::jit::GraphFunction& function, torch::jit::Node& node) {
    if (const auto callee = node.output()->type()->cast<c10::FunctionType>())
      return add_function(*callee->function());
    const std::optional<c10::IValue> value = torch::jit::toIValue(node.output());
    if (!value) return;
    out_ = &found_.constants;
    const std::size_t before = out_->size();
    add_value(*value, {value->isDevice() ? "<code>/" + key_path(function.qualname().qualifiedName())
                                         : c10::str("<constants>/", constant_count_)});
    if (!value->isDevice() && out_->size() > before) ++constant_count_;
  }

  ScriptContents found_;
  std::vector<ScriptValue>* out_ = &found_.attributes;
  std::unordered_set<const void*> seen_;
  std::size_t constant_count_ = 0;
};
// NOLINTEND(misc-no-recursion)

}  // namespace

std::optional<c10::IValue> custom_state(const ScriptObject& object) {
  torch::jit::Function* get = object->type()->findMethod("__getstate__");
  if (get == nullptr || object->type()->findMethod("__setstate__") == nullptr) return std::nullopt;
  return (*get)({object});
}

c10::ArrayRef<c10::IValue> elements_of(const c10::IValue& value) {
  return value.isList() ? value.toListRef() : c10::ArrayRef<c10::IValue>(value.toTupleRef().elements());
}

bool is_native(const ScriptObject& object) {
  return !object->slots().empty() && object->getSlot(0).isCapsule();
}

ScriptContents script_contents(const torch::jit::Module& module) { return ScriptWalk().run(module); }

std::vector<c10::IValue> constants_as_saved(const torch::jit::Module& module) {
  torch::jit::ExtraFilesMap sources;
  std::vector<c10::IValue> constants;
  torch::jit::jitModuleToPythonCodeAndConstants(module, &sources, &constants);
  return constants;
}

std::vector<at::Tensor> tensors_in(const c10::IValue& value) {
  std::vector<at::Tensor> tensors;
  for (const ScriptValue& part : ScriptWalk().list(value)) {
    if (part.value.isTensor()) tensors.push_back(part.value.toTensor());
  }
  return tensors;
}

}  // namespace ferry::detail

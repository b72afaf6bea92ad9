// Moves a TorchScript module: its tensors, its device attributes, and the tensors and devices in its code.
#include <torch/csrc/jit/ir/constants.h>

#include <algorithm>
#include <memory>
#include <unordered_map>

#include "base/fail.h"
#include "module_tree.h"
#include "script_module.h"

namespace ferry {
namespace detail {
namespace {

class ScriptMove {
 public:
  ScriptMove(const torch::jit::Module& module, const MoveOptions& options)
      : contents_(script_contents(module)), options_(options) {
    if (options.device) device_ = at::empty({0}, *options.device).device();  // This adds the index.
    names_accelerator_ = std::ranges::any_of(contents_.constants, [](const ScriptValue& constant) {
      return constant.value.isDevice() && !constant.value.toDevice().is_cpu() &&
             !constant.value.toDevice().is_meta();
    });
  }

  void run() {
    NamedTensors tensors;
    for (const auto* values : {&contents_.attributes, &contents_.constants}) {
      for (const ScriptValue& held : *values) {
        if (!held.value.isTensor()) continue;
        const at::Tensor& tensor = held.value.toTensor();
        if (held.packed)
          require_staying(held.path, tensor);
        else if (values == &contents_.attributes)
          tensors.emplace_back(held.path, tensor);
        else
          convert_constant(tensor);
      }
    }
    move_in_place(tensors, options_);
    // Nothing from here on needs device memory.
    for (const ScriptObject& object : contents_.objects) {
      for (std::size_t slot = 0; slot < object->slots().size(); ++slot)
        object->setSlot(slot, moved(object->getSlot(slot), false));
    }
    for (torch::jit::Node* node : contents_.nodes) move_node(*node);
    for (torch::jit::GraphFunction* function : contents_.functions) renew(*function);
  }

 private:
  void require_staying(const std::string& path, const at::Tensor& tensor) const {
    if (device_.value_or(tensor.device()) == tensor.device() && !options_.dtype) return;
    fail(ErrorKind::unsupported,
         c10::str("the module's ", path, " is part of weights that are packed for ", tensor.device(),
                  ", so it can be neither moved nor cast."),
         "Nothing is changed. Move the model from before it was quantized or packed.");
  }

  /// A constant may be shared with clones of the module, so it is replaced and not changed. A trace keeps
  /// Python's numbers as scalars on the CPU, which mix with any tensor and so stay as they are.
  void convert_constant(const at::Tensor& tensor) {
    if (tensor.dim() == 0 && tensor.is_cpu()) return;
    at::Tensor& result = constants_[tensor.unsafeGetTensorImpl()];
    const bool casts = tensor.is_floating_point() && options_.dtype && c10::isFloatingType(*options_.dtype);
    if (!result.defined())
      result = tensor.detach().to(device_.value_or(tensor.device()),
                                  casts ? *options_.dtype : tensor.scalar_type());
  }

  /// Code that also names an accelerator means the host where it names the CPU.
  [[nodiscard]] c10::Device moved(c10::Device device) const {
    return device.is_meta() || (device.is_cpu() && names_accelerator_) ? device : device_.value_or(device);
  }

  /// The lists and dicts of attributes change in place, and those of constants are copied.
  c10::IValue moved(const c10::IValue& value, bool is_constant) const {  // NOLINT(misc-no-recursion)
    if (value.isDevice()) return moved(value.toDevice());
    if (value.isTensor() && is_constant) {
      const auto found = constants_.find(value.toTensor().unsafeGetTensorImpl());
      return found == constants_.end() ? value : found->second;
    }
    if (value.isList()) {
      const c10::impl::GenericList list = is_constant ? value.toList().copy() : value.toList();
      for (std::size_t i = 0; i < list.size(); ++i) list.set(i, moved(list.get(i), is_constant));
      return list;
    }
    if (value.isGenericDict()) {
      const c10::impl::GenericDict dict = is_constant ? value.toGenericDict().copy() : value.toGenericDict();
      for (const auto& item : dict) item.setValue(moved(item.value(), is_constant));
      return dict;
    }
    if (!value.isTuple()) return value;
    std::vector<c10::IValue> items;
    for (const c10::IValue& item : value.toTupleRef().elements()) items.push_back(moved(item, is_constant));
    return c10::ivalue::Tuple::createNamed(std::move(items), value.toTupleRef().type());
  }

  void move_node(torch::jit::Node& node) const {
    using Attribute = torch::jit::AttributeKind;
    const c10::Symbol value = c10::attr::value;
    if (node.kind() == c10::prim::Constant && node.hasAttribute(value)) {
      if (node.kindOf(value) == Attribute::t) node.t_(value, moved(node.t(value), true).toTensor());
      if (node.kindOf(value) == Attribute::ival) node.ival_(value, moved(node.ival(value), true));
      if (node.kindOf(value) == Attribute::s && node.output()->type() == c10::DeviceObjType::get())
        node.s_(value, moved(c10::Device(node.s(value))).str());
    }
    // A traced graph notes the device and dtype of each tensor, which the optimiser would trust.
    for (torch::jit::Value* output : node.outputs()) forget_details(*output);
    for (torch::jit::Value* input : node.inputs()) forget_details(*input);
    const bool calls_cuda = node.kind() == c10::Symbol::aten("cuda");
    // This is how `x.to(self.device)` compiles if the attribute is a string.
    const bool reads_attribute = node.kind() == c10::aten::device && node.inputs().size() == 1 &&
                                 node.input()->node()->kind() == c10::prim::GetAttr &&
                                 node.input()->type() == c10::StringType::get();
    if (!device_ || (!calls_cuda && !reads_attribute)) return;
    const torch::jit::WithInsertPoint before(&node);
    torch::jit::Graph& graph = *node.owningGraph();
    torch::jit::Value* device = graph.insertConstant(*device_);
    node.output()->replaceAllUsesWith(calls_cuda ? graph.insert(c10::aten::to, {node.input(), device})
                                                 : device);
    node.destroy();
  }

  static void forget_details(torch::jit::Value& value) {
    if (const auto type = value.type()->cast<c10::TensorType>(); type && type->device())
      value.setType(c10::TensorType::get());
  }

  /// A function that has run keeps optimised copies of its graph and of those that it calls. LibTorch has no
  /// way to drop them all, so the function is constructed again in the same place, where its callers point.
  void renew(torch::jit::GraphFunction& function) const {
    std::vector<c10::Argument> arguments;
    for (const c10::Argument& old : function.getSchema().arguments()) {
      const std::optional<c10::IValue>& fallback = old.default_value();
      arguments.push_back(
          fallback && (fallback->isDevice() || fallback->isTensor())
              ? c10::Argument(old.name(), old.type(), old.N(), moved(*fallback, true), old.kwarg_only())
              : old);
    }
    c10::FunctionSchema schema = function.getSchema().cloneWithArguments(std::move(arguments));
    c10::QualifiedName name = function.qualname();
    std::shared_ptr<torch::jit::Graph> graph = function.graph();
    std::destroy_at(&function);
    std::construct_at(&function, std::move(name), std::move(graph), nullptr)->setSchema(std::move(schema));
  }

  ScriptContents contents_;
  const MoveOptions& options_;
  std::optional<c10::Device> device_;
  bool names_accelerator_ = false;
  std::unordered_map<const void*, at::Tensor> constants_;
};

}  // namespace
}  // namespace detail

void to(torch::jit::Module& module, const MoveOptions& options) { detail::ScriptMove(module, options).run(); }

}  // namespace ferry

#include "script_fill.h"

#include <algorithm>
#include <map>
#include <unordered_set>

#include "base/fail.h"
#include "bridge.h"
#include "graph/program.h"
#include "graph/values.h"
#include "materialise.h"

// NOLINTBEGIN(misc-no-recursion): each recursion follows the live module, which LibTorch walks recursively
// too.
namespace ferry::detail {
namespace {

bool holds_tensor(const c10::IValue& value) {
  bool found = false;
  value.visit([&](const c10::IValue& part) {
    return found = found || part.isTensor() || (part.isObject() && is_native(part.toObject()));
  });
  return found;
}

/// Compares the bits, so that a NaN equals itself.
bool same_constant(const at::Tensor& a, const at::Tensor& b) {
  if (!is_dense(a) || !is_dense(b)) return a.is_quantized() ? a.equal(b) : a.to_dense().equal(b.to_dense());
  const auto bits = [](const at::Tensor& t) {
    return t.resolve_conj().resolve_neg().clone(at::MemoryFormat::Contiguous).view(-1).view(at::kByte);
  };
  return a.equal(b) || (a.is_floating_point() && a.isnan().any().item<bool>() && bits(a).equal(bits(b)));
}

std::string key_lines(const char* title, const std::vector<std::string>& keys) {
  return keys.empty() ? "" : c10::str(title, ": ", escaped(listed(keys)), "\n");
}

}  // namespace

ScriptFill::ScriptFill(const torch::jit::Module& module, StateSource& source, const LoadOptions& options)
    : source_(source),
      graph_(source.document.graph),
      excluded_(options.exclude),
      from_script_(source.document.program &&
                   module_layout(source.document) == ModuleLayout::scripted_module) {
  Document& document = source.document;
  match_object(module._ivalue(), from_script_ ? document.root : kNoNode, "");
  if (from_script_) {
    const Outline outline(document);
    for (const ModuleTensor& tensor : module_tensors(outline, ModuleLayout::scripted_module)) {
      if (tensor.in_state_dict) pairs_.insert(pairs_.end(), {graph_.add_string(tensor.key), tensor.node});
    }
    const NodeId table = std::ranges::find(document.sections, kConstantsSection, &RootSection::name)->node;
    const std::vector<NodeId> constants = tensors_below(table);
    const std::vector<ScriptValue> live_constants = script_contents(module).constants;
    std::vector<NodeId> needed = constants;
    for (const Restoration& restoration : restorations_)
      std::ranges::copy(tensors_below(restoration.node), std::back_inserter(needed));
    std::vector<NodeId> taken = pairs_;
    for (const auto* nodes : {&std::as_const(needed), &constants})
      taken.insert(taken.end(), nodes->begin(), nodes->end());
    unmatched_.unexpected_keys = tensors_left_behind(outline, taken);
    Transaction transaction;
    replace_program(document, graph_.add_container(Kind::dict, pairs_), transaction);
    transaction.commit();
    source.origin.layout = ModuleLayout::scripted_module;
    read_tensors(needed);
    for (const Restoration& restoration : restorations_) restore(restoration);
    compare_constants(live_constants, constants, !options.root);
    if (!options.root && constants.size() > 1 && unmatched_.missing_keys.empty())
      compare_places(module, table);
  } else {
    flatten_to_state_dict(
        document, [](const ModuleTensor& tensor) { return tensor.in_state_dict; }, source.origin);
    warn(left_behind_warnings(document, source.origin));
    // A frozen module has nothing but constants, so it would accept a file and take nothing from it.
    if (targets_.empty()) compare_constants(script_contents(module).constants, {}, false);
  }
  if (!options.strict || (unmatched_.missing_keys.empty() && unmatched_.unexpected_keys.empty())) return;
  // Keys that differ say more, since the state dict may only lie deeper in the file.
  std::vector<StateSlot> slots;
  for (const auto& [key, tensor] : targets_)
    slots.push_back({.key = key, .optional = excluded_.selects(key)});
  static_cast<void>(match_state(document, slots, true, source.origin, ApiLanguage::cpp));
  fail(ErrorKind::mismatch, document.name + " does not fit the module, which is unchanged.",
       key_lines("Constants or packed weights that differ from the file's, or that it lacks",
                 unmatched_.missing_keys) +
           key_lines("Not in the module", unmatched_.unexpected_keys) +
           "Frozen and traced weights are part of the code. Load the whole program with torch::jit::load, or "
           "pass "
           ".strict = false to load the rest.");
}

void ScriptFill::match_object(const ScriptObject& object, NodeId node, const std::string& key) {
  if (std::ranges::count(ancestors_, object.get()) > 0 || match_custom_state(object, node, key)) return;
  ancestors_.push_back(object.get());
  const c10::ClassType& type = *object->type();
  const NodeId state = graph_.is(node, Kind::object) ? graph_.object(node).state : kNoNode;
  const bool is_quantized = type.repr_str().find(".quantized.") != std::string::npos;
  for (std::size_t slot = 0; slot < object->slots().size(); ++slot) {
    const std::string& name = type.getAttributeName(slot);
    const std::string inner_key = key.empty() ? name : c10::str(key, '.', name);
    const NodeId inner = graph_.find(state, name);
    const c10::IValue& value = object->getSlot(slot);
    if (is_quantized && (name == "scale" || name == "zero_point") && (value.isDouble() || value.isInt())) {
      if (excluded_.selects(inner_key)) continue;
      if (inner == kNoNode)
        unmatched_.missing_keys.push_back(inner_key);
      else
        slot_values_.push_back({object, slot, build(inner, value, inner_key)});
    } else {
      match_value(value, inner, inner_key,
                  type.is_module() && (type.is_parameter(slot) || type.is_buffer(slot)));
    }
  }
  ancestors_.pop_back();
}

/// Returns true if the object's weights are not in its attributes, or the file does not have them there.
bool ScriptFill::match_custom_state(const ScriptObject& object, NodeId node, const std::string& key) {
  if (!from_script_ && !is_native(object)) return false;
  const std::optional<c10::IValue> state = custom_state(object);
  if (!state || !holds_tensor(*state) || excluded_.selects(key)) return state || is_native(object);
  if (graph_.is(node, Kind::object) && graph_.object(node).state != kNoNode)
    restorations_.push_back({key, object, node});
  else
    unmatched_.missing_keys.push_back(key);
  return true;
}

/// A state dict has only the parameters and buffers. A TorchScript file has every other tensor as well.
void ScriptFill::match_value(const c10::IValue& value, NodeId node, const std::string& key, bool is_state) {
  if (value.isObject()) return match_object(value.toObject(), node, key);
  if (value.isTensor() && value.toTensor().defined() && (is_state || from_script_)) {
    targets_.emplace_back(key, value.toTensor());
    if (!is_state && node != kNoNode) pairs_.insert(pairs_.end(), {graph_.add_string(key), node});
  } else if (value.isList() || value.isTuple()) {
    const std::size_t in_file =
        graph_.is(node, Kind::list) || graph_.is(node, Kind::tuple) ? graph_.items(node).size() : 0;
    const c10::ArrayRef<c10::IValue> items = elements_of(value);
    for (std::size_t i = 0; i < items.size(); ++i)
      match_value(items[i], i < in_file ? graph_.items(node)[i] : kNoNode, c10::str(key, '.', i), false);
  } else if (value.isGenericDict() && holds_tensor(value)) {
    std::map<std::string, NodeId> in_file;
    for (std::size_t i = 0; graph_.is(node, Kind::dict) && i < graph_.items(node).size(); i += 2) {
      const NodeId name = graph_.items(node)[i];
      if (graph_.is(name, Kind::string) || graph_.is(name, Kind::integer))
        in_file[graph_.is(name, Kind::string) ? std::string(graph_.bytes(name))
                                              : std::to_string(graph_.integer(name))] =
            graph_.items(node)[i + 1];
    }
    for (const auto& item : value.toGenericDict()) {
      const std::string name = item.key().isString() ? item.key().toStringRef() : c10::str(item.key());
      match_value(item.value(), in_file.try_emplace(name, kNoNode).first->second, c10::str(key, '.', name),
                  false);
    }
  }
}

std::vector<NodeId> ScriptFill::tensors_below(NodeId node) const {
  std::vector<NodeId> tensors;
  std::unordered_set<NodeId> seen;
  for (std::vector<NodeId> pending{node}; !pending.empty();) {
    const NodeId next = pending.back();
    pending.pop_back();
    if (seen.insert(next).second)
      graph_.is(next, Kind::tensor) ? tensors.push_back(next) : graph_.references(next, pending);
  }
  return tensors;
}

void ScriptFill::read_tensors(const std::vector<NodeId>& nodes) {
  if (nodes.empty()) return;
  Transaction undone;
  undone.assign(source_.document.root, graph_.add_container(Kind::list, nodes));
  const c10::impl::GenericList values =
      materialise(source_.document, source_.saved_devices).ivalue().toList();
  for (std::size_t i = 0; i < nodes.size(); ++i) {
    if (values.get(i).isTensor()) tensors_[nodes[i]] = values.get(i).toTensor().detach();
  }
}

/// Returns the file's value with the types of the module's own, and throws unless the two have one form.
c10::IValue ScriptFill::build(NodeId node, const c10::IValue& like, const std::string& key) const {
  const Kind kind = graph_.kind(node);
  if (const auto tensor = tensors_.find(node); tensor != tensors_.end() && like.isTensor()) {
    const at::Tensor& old = like.toTensor();
    if (old.sizes() == tensor->second.sizes() && old.scalar_type() == tensor->second.scalar_type())
      return tensor->second.to(old.device()).set_requires_grad(old.requires_grad());
  }
  if (kind == Kind::none && like.isNone()) return {};
  if (kind == Kind::boolean && like.isBool()) return node == Graph::kTrue;
  if (kind == Kind::integer && like.isInt()) return graph_.integer(node);
  if (kind == Kind::real && like.isDouble()) return graph_.real(node);
  if (kind == Kind::string && like.isString()) return std::string(graph_.bytes(node));
  if (like.isDevice()) return like;
  if (kind == Kind::object && like.isObject() && graph_.object(node).state != kNoNode) {
    if (const std::optional<c10::IValue> state = custom_state(like.toObject())) {
      // This is how torch::jit::load makes the object.
      const c10::ClassTypePtr type = like.toObject()->type();
      const ScriptObject fresh = c10::ivalue::Object::create(
          c10::StrongTypePtr(like.toObject()->compilation_unit(), type), type->numAttributes());
      type->getMethod("__setstate__")({fresh, build(graph_.object(node).state, *state, key)});
      return fresh;
    }
  }
  if (((kind == Kind::list && like.isList()) || (kind == Kind::tuple && like.isTuple())) &&
      graph_.items(node).size() == elements_of(like).size()) {
    c10::impl::GenericList items(like.isList() ? like.toList().elementType() : c10::AnyType::get());
    for (std::size_t i = 0; i < graph_.items(node).size(); ++i)
      items.push_back(build(graph_.items(node)[i], elements_of(like)[i], key));
    return like.isList() ? c10::IValue(items)
                         : c10::ivalue::Tuple::createNamed(items.vec(), like.toTupleRef().type());
  }
  fail(ErrorKind::mismatch,
       c10::str(escaped(key.empty() ? "the module's state" : key), " has other shapes or types in ",
                source_.document.name, " than in the module, which is unchanged."),
       "Load the whole program with torch::jit::load.");
}

void ScriptFill::restore(const Restoration& restoration) {
  const ScriptObject fresh = build(restoration.node, restoration.object, restoration.key).toObject();
  for (std::size_t slot = 0; slot < fresh->slots().size(); ++slot) {
    const bool is_mode = fresh->type()->getAttributeName(slot) == "training";
    if (!is_mode) slot_values_.push_back({restoration.object, slot, fresh->getSlot(slot)});
  }
}

void ScriptFill::compare_constants(const std::vector<ScriptValue>& constants,
                                   const std::vector<NodeId>& in_file, bool is_whole_file) {
  std::multimap<std::pair<c10::ScalarType, std::vector<std::int64_t>>, std::pair<at::Tensor, bool>> by_shape;
  for (const NodeId node : in_file) {
    if (const auto found = tensors_.find(node); found != tensors_.end())
      by_shape.emplace(std::pair(found->second.scalar_type(), found->second.sizes().vec()),
                       std::pair(found->second.cpu(), false));
  }
  for (const ScriptValue& constant : constants) {
    // A trace turns Python's numbers into scalars, where a script keeps them in its source.
    if (!constant.value.isTensor() || (constant.value.toTensor().dim() == 0 && in_file.empty())) continue;
    const at::Tensor own = constant.value.toTensor().cpu();
    bool found = false;
    for (auto [other, end] = by_shape.equal_range({own.scalar_type(), own.sizes().vec()}); other != end;
         ++other) {
      auto& [tensor, is_matched] = other->second;
      if (same_constant(own, tensor)) found = is_matched = true;
    }
    if (!found) unmatched_.missing_keys.push_back(constant.path);
  }
  // Equal constants are saved once, so a weight that was such a twin can change while the other stays.
  for (const auto& [form, other] : by_shape) {
    if (is_whole_file && !other.second && !form.second.empty())
      unmatched_.unexpected_keys.push_back(c10::str("<constants> of shape ", c10::IntArrayRef(form.second)));
  }
}

/// The same constants make another model if they have changed places. A file numbers them by their first use.
void ScriptFill::compare_places(const torch::jit::Module& module, NodeId table) {
  const std::vector<c10::IValue> own = constants_as_saved(module);
  if (!graph_.is(table, Kind::tuple) || own.size() != graph_.items(table).size()) return;
  for (std::size_t i = 0; i < own.size(); ++i) {
    const std::vector<NodeId> in_file = tensors_below(graph_.items(table)[i]);
    const auto is_in_file = [&](const at::Tensor& tensor) {
      return std::ranges::any_of(in_file, [&](NodeId node) {
        const auto other = tensors_.find(node);
        return other != tensors_.end() && other->second.scalar_type() == tensor.scalar_type() &&
               other->second.sizes() == tensor.sizes() && same_constant(tensor.cpu(), other->second.cpu());
      });
    };
    if (!std::ranges::all_of(tensors_in(own[i]), is_in_file))
      unmatched_.missing_keys.push_back(c10::str("<constants>/", i));
  }
}

void ScriptFill::apply(KeyReport& report) const {
  for (const auto& [object, slot, value] : slot_values_) object->setSlot(slot, value);
  std::ranges::copy(unmatched_.missing_keys, std::back_inserter(report.missing_keys));
  std::ranges::copy(unmatched_.unexpected_keys, std::back_inserter(report.unexpected_keys));
}

}  // namespace ferry::detail
// NOLINTEND(misc-no-recursion)

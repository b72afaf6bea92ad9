// Finds, in a file, the values for everything that a TorchScript module holds.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "load/exclusions.h"
#include "module_fill.h"
#include "script_module.h"

namespace ferry::detail {

/// Tensors are streamed by a ModuleFill. Packed weights and the scales of quantized layers are built here,
/// and put in place afterwards. The constants in the code cannot be told apart by name, so they are only
/// compared.
class ScriptFill {
 public:
  /// Replaces the document's root with a state dict for targets(). If the options are strict, it throws for a
  /// weight of the module that it cannot load. It changes nothing in the module.
  ScriptFill(const torch::jit::Module& module, StateSource& source, const LoadOptions& options);

  [[nodiscard]] const NamedTensors& targets() const { return targets_; }

  /// Sets what is not streamed, and adds what it could not match to `report`.
  void apply(KeyReport& report) const;

 private:
  struct Restoration {
    std::string key;
    ScriptObject object;
    NodeId node;
  };
  struct SlotValue {
    ScriptObject object;
    std::size_t slot;
    c10::IValue value;
  };

  void match_object(const ScriptObject& object, NodeId node, const std::string& key);
  void match_value(const c10::IValue& value, NodeId node, const std::string& key, bool is_state);
  bool match_custom_state(const ScriptObject& object, NodeId node, const std::string& key);
  [[nodiscard]] std::vector<NodeId> tensors_below(NodeId node) const;
  void read_tensors(const std::vector<NodeId>& nodes);
  [[nodiscard]] c10::IValue build(NodeId node, const c10::IValue& like, const std::string& key) const;
  void restore(const Restoration& restoration);
  void compare_constants(const std::vector<ScriptValue>& constants, const std::vector<NodeId>& in_file,
                         bool is_whole_file);
  void compare_places(const torch::jit::Module& module, NodeId table);

  StateSource& source_;
  Graph& graph_;
  KeySelectors excluded_;
  bool from_script_;
  NamedTensors targets_;
  std::vector<NodeId> pairs_;
  std::vector<const void*> ancestors_;
  std::vector<Restoration> restorations_;
  std::unordered_map<NodeId, at::Tensor> tensors_;
  std::vector<SlotValue> slot_values_;
  KeyReport unmatched_;
};

}  // namespace ferry::detail

// Finds what `state_dict()` would return for a program or a whole pickled module, without any of its classes.
#pragma once

#include <cstdint>
#include <span>
#include <string>
#include <vector>

#include "graph/outline.h"
#include "ops/transaction.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Says how the root holds its tensors.
enum class ModuleLayout : std::uint8_t { dict, pickled_module, scripted_module };

struct ModuleTensor {
  std::string key;
  NodeId node;
  bool in_state_dict;  ///< This is false for a plain attribute of a scripted module.
};

/// Tells the layout from the root alone.
[[nodiscard]] ModuleLayout module_layout(const Document& document);

/// Returns the tensors of a pickled or scripted module at the root, in the order of `state_dict()`.
[[nodiscard]] std::vector<ModuleTensor> module_tensors(const Outline& outline, ModuleLayout layout);

/// Returns the paths of the module's tensors whose storages none of the `taken` nodes uses. Sample inputs and
/// scalar constants are no weights, so they do not count.
[[nodiscard]] std::vector<std::string> tensors_left_behind(const Outline& outline,
                                                           std::span<const NodeId> taken);

/// Makes the document a plain checkpoint of `root`, with no code and no sections.
void replace_program(Document& document, NodeId root, Transaction& transaction);

/// Implements the `state_dict` edit.
void extract_state_dict(Document& document, Transaction& transaction, EditReport& report);

}  // namespace ferry::detail

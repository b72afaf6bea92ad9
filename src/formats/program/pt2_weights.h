// Reads the tensors of a `.pt2` archive: raw records that a JSON file describes, and whole torch.save files.
#pragma once

#include <map>
#include <string_view>

#include "formats/program/export_json.h"
#include "formats/program/program_reader.h"

namespace ferry::detail {

class Pt2Weights {
 public:
  Pt2Weights(ProgramBuilder& builder, Document& document)
      : builder_(builder), document_(document), graph_(document.graph) {}

  /// Returns the root of the torch.save file in a record, or None if it is empty or holds something else.
  NodeId read_saved(ProgramRecord& record);

  /// Returns a dict of the values that a `*_config.json` lists. Their records lie in the same folder.
  NodeId read_listed(ProgramRecord& config);

  /// Returns a dict of the weights that AOTInductor packed beside its code, as `weights_config.json` lists
  /// them.
  NodeId read_compiled(ProgramRecord& config);

 private:
  ProgramRecord& record_named(const std::string& name, std::string_view key);
  NodeId add_raw(const ExportJson& json, NodeId payload, ProgramRecord& data, ProgramRecord& config,
                 std::string_view key);
  NodeId add_numbers(const ExportJson& json, NodeId numbers);
  NodeId add_call(std::string_view function, std::initializer_list<NodeId> args);
  NodeId add_view(StorageId storage, DType dtype, NodeId offset, NodeId shape, NodeId strides);
  NodeId finish_dict(NodeId first, std::span<const NodeId> pairs);
  [[noreturn]] void malformed(const ProgramRecord& config, std::string_view key) const;

  ProgramBuilder& builder_;
  Document& document_;
  Graph& graph_;
  std::map<const ProgramRecord*, NodeId> saved_;
};

}  // namespace ferry::detail

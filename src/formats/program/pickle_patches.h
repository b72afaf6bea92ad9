// Finds the places where a pickle spells a device.
#pragma once

#include <string>
#include <string_view>
#include <unordered_set>
#include <vector>

#include "codec/pickle_reader.h"
#include "graph/program.h"

namespace ferry::detail {

/// A tag often shares its memo slot with the user's own strings. So every use of such a string is patched:
/// the devices get their new names, and the other uses get the old text.
class PatchedPickle {
 public:
  /// Reads the pickle into the graph of `document`, which has to be a program.
  PatchedPickle(std::string bytes, Document& document);

  [[nodiscard]] NodeId root() const { return root_; }
  /// Returns the first of the nodes that it added.
  [[nodiscard]] NodeId first() const { return first_; }

  /// Returns a `torch.device` value for each device of a pickle whose storages will not be read.
  [[nodiscard]] std::vector<NodeId> tags_as_devices();

  /// Returns the patches. The storages must have been attached, unless tags_as_devices() was called.
  /// The strings of `device_texts` count as devices wherever a tuple holds them.
  [[nodiscard]] std::vector<Patch> finish(const ScriptClass::Names& device_texts = {});

 private:
  [[nodiscard]] const PickleSpans::StringUse* use_of(NodeId string) const;
  void add(NodeId string, Patch patch);
  void add_device_call(NodeId call, NodeId subject);
  void add_device_attributes(NodeId object);
  void add_device_strings(NodeId& holder);
  void add_device_texts(const ScriptClass::Names& texts);
  void add_fake_tensors();
  void add_other_uses();

  Document& document_;
  Graph& graph_;
  SourcePtr bytes_;
  NodeId first_;
  NodeId end_ = 0;
  NodeId root_ = kNoNode;
  PickleSpans spans_;
  std::vector<std::pair<NodeId, NodeId>> tags_;  ///< Each is a persistent id and the string of its location.
  std::vector<Patch> patches_;
  std::unordered_set<NodeId> patched_;
  std::unordered_set<NodeId> patched_originals_;
};

}  // namespace ferry::detail

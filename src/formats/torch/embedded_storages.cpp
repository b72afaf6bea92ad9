#include "formats/torch/embedded_storages.h"

#include <unordered_map>

#include "base/fail.h"
#include "formats/torch/legacy_input.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// The embedded file is read into a separate document, so that only its one storage can reach the outer one.
StorageRef read_storage(Document& document, const SourcePtr& bytes) {
  Document embedded;
  embedded.name = document.name;
  const NodeId root = read_embedded_legacy(bytes, embedded);
  if (!embedded.graph.is(root, Kind::storage)) {
    fail(ErrorKind::unsafe,
         text("{} hides other objects where PyTorch would embed a storage.", document.name),
         "No pickler writes that: the file was made to run code. Do not load it.");
  }
  const StorageRef& storage = embedded.graph.storage(root);
  const Storage& found = embedded.storages[storage.id];
  return {document.add_storage({.blob = found.blob, .device = found.device}), storage.dtype};
}

}  // namespace

void lift_embedded_storages(Document& document, NodeId first, const SourcePtr& pickle) {
  Graph& graph = document.graph;
  std::unordered_map<NodeId, StorageRef> by_bytes;
  const std::size_t end = graph.size();
  for (NodeId node = first; node < end; ++node) {
    if (graph.kind(node) != Kind::object) continue;
    const Object& call = graph.object(node);
    if (!graph.is(call.callable, Kind::global) || graph.bytes(call.callable) != kLoadFromBytes) continue;
    const NodeId data = graph.items(call.args).size() == 1 ? graph.items(call.args).front() : Graph::kNone;
    const Kind kind = graph.kind(data);
    if (kind != Kind::extent && kind != Kind::file && kind != Kind::bytes && kind != Kind::old_string) {
      fail_damaged(document.name, "it embeds a storage in a malformed way");
    }
    const auto [known, added] = by_bytes.try_emplace(data);
    if (added) {
      known->second = read_storage(
          document, kind == Kind::extent
                        ? slice_source(pickle, graph.extent(data).offset, graph.extent(data).size)
                    : kind == Kind::file ? bytes_source(document, data)
                                         : memory_source(document.name, std::string(graph.bytes(data))));
    }
    graph.replace(node, graph.add_storage(known->second));
  }
}

}  // namespace ferry::detail

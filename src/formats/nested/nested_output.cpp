#include "formats/nested/nested_output.h"

#include <unordered_set>

#include "base/fail.h"
#include "base/little_endian.h"
#include "graph/program.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

class Snapshot {
 public:
  Snapshot(const Document& document, bool with_devices)
      : document_(document), graph_(document.graph), with_devices_(with_devices) {}

  std::string take(const FileRef& file) && {
    std::unordered_set<NodeId> seen;
    for (std::vector<NodeId> pending{file.root, file.sections == kNoNode ? Graph::kNone : file.sections};
         !pending.empty();) {
      const NodeId node = pending.back();
      pending.pop_back();
      add(node);
      if (!seen.insert(node).second || (!with_devices_ && as_device(graph_, node))) continue;
      graph_.references(node, pending);
      add(pending.size());
      if (graph_.is(node, Kind::tensor)) add_view(graph_.tensor(node));
      if (const StorageId id = own_storage(graph_, node); id != kNoStorage) add_storage(id);
    }
    return std::move(out_);
  }

 private:
  void add(auto number) { append_le<std::uint64_t>(out_, static_cast<std::uint64_t>(number)); }

  void add_view(const Tensor& tensor) {
    add(tensor.dtype);
    add(tensor.offset);
    for (const std::int64_t stride : tensor.strides) add(stride);
  }

  void add_storage(StorageId id) {
    const Storage& storage = document_.storages[id];
    add(id);
    add(storage.blob.size());
    if (with_devices_) {
      add(storage.device.str().size());
      out_ += storage.device.str();
    }
    add(reinterpret_cast<std::uintptr_t>(storage.blob.filter.get()));
  }

  const Document& document_;
  const Graph& graph_;
  bool with_devices_;
  std::string out_;
};

}  // namespace

OutputPlan plan_file(const Document& outer, const Document& opened, NodeId root) {
  Document document;
  document.name = opened.name;
  document.format = opened.format;
  document.attachments = opened.attachments;
  document.metadata = opened.metadata;
  document.trailing_bytes = opened.trailing_bytes;
  document.root = root;
  document.sections = opened.sections;
  document.program = opened.program;
  document.graph = outer.graph.overlay();
  document.storages = outer.storages;
  document.nested = outer.nested;
  return plan_output(document, own_format(document));
}

std::string snapshot_of_file(const Document& document, NodeId node) {
  return Snapshot(document, true).take(document.graph.file(node));
}

std::string structure_of_file(const Document& document, NodeId node) {
  return Snapshot(document, false).take(document.graph.file(node));
}

OutputPlan plan_bytes(const Document& document, NodeId node) {
  const Graph& graph = document.graph;
  const Document* opened =
      graph.is(node, Kind::file) ? document.nested[graph.file(node).index].opened.get() : nullptr;
  if (opened != nullptr && opened->program && graph.file(node).root != kNoNode) {
    if (opened->program->broken) throw Error(*opened->program->broken);
    if (structure_of_file(document, node) != opened->program->structure) {
      fail(ErrorKind::unsupported,
           text("{} is {}, which an edit of anything but its devices would break.", opened->name,
                program_noun(*opened)),
           "Leave the whole program out, or edit only the paths outside it.");
    }
  }
  if (opened != nullptr && graph.file(node).root != kNoNode &&
      snapshot_of_file(document, node) != *document.nested[graph.file(node).index].snapshot)
    return plan_file(document, *opened, graph.file(node).root);
  OutputPlan plan;
  plan.layout.add_blob(whole_blob(bytes_source(document, node)));
  plan.blob_storages = {kNoStorage};
  return plan;
}

}  // namespace ferry::detail

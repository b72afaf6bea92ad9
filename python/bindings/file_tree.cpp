// Lets Python walk a document's containers beside live ones, without building any of its values.
#include <unordered_set>

#include "graph/tensor_values.h"
#include "graph/values.h"
#include "keys.h"
#include "ops/state_dict.h"
#include "records.h"

namespace ferry::python {
namespace {

class FileTree {
 public:
  explicit FileTree(PythonDocument& wrapper) : document_(&wrapper.document) {}

  [[nodiscard]] NodeId root() const { return document_->root; }
  void set_root(NodeId node) { document_->root = node; }

  /// Returns true for a program or a whole pickled module, of which only the state dict can be walked.
  [[nodiscard]] bool is_model() const {
    return document_->program || module_layout(*document_) != ModuleLayout::dict;
  }

  /// Returns the values of a mapping by their keys, or nothing for any other node.
  [[nodiscard]] std::optional<nb::typed<nb::dict, nb::any, NodeId>> mapping(NodeId node) const {
    const NodeId dict = graph().mapping(node);
    if (dict == kNoNode && !graph().is_call(node, "collections", "OrderedDict")) return std::nullopt;
    const std::span<const NodeId> pairs = dict == kNoNode ? std::span<const NodeId>() : graph().items(dict);
    nb::dict values;
    for (std::size_t i = 0; i < pairs.size(); i += 2) values[key(pairs[i], true)] = pairs[i + 1];
    return values;
  }

  /// Returns the items of a list, a tuple or a named tuple, or nothing for any other node.
  [[nodiscard]] std::optional<std::vector<NodeId>> sequence(NodeId node) const {
    if (graph().is(node, Kind::object) && graph().object(node).call == Object::Call::newobj &&
        graph().object(node).args != Graph::kEmptyTuple)
      node = graph().object(node).args;
    if (!graph().is(node, Kind::list) && !graph().is(node, Kind::tuple)) return std::nullopt;
    return std::vector(graph().items(node).begin(), graph().items(node).end());
  }

  /// Returns the value of a string or a number, as mapping() gives keys.
  [[nodiscard]] nb::any as_key(NodeId node) const { return nb::borrow<nb::any>(key(node, true)); }

  /// Returns the dtype and the shape of a tensor whose elements can be streamed, and otherwise nothing.
  [[nodiscard]] std::optional<std::pair<DType, std::vector<std::int64_t>>> dense(NodeId node) const {
    if (!graph().is(node, Kind::tensor)) return std::nullopt;
    const Tensor& tensor = graph().tensor(node);
    if (tensor.kind != TensorKind::dense || !has_plain_values(tensor)) return std::nullopt;
    return std::pair(tensor.dtype, std::vector(tensor.shape.begin(), tensor.shape.end()));
  }

  [[nodiscard]] bool holds_tensor(NodeId node) const {
    std::unordered_set<NodeId> seen;
    for (std::vector<NodeId> pending{node}; !pending.empty();) {
      const NodeId next = pending.back();
      pending.pop_back();
      if (graph().is(next, Kind::tensor)) return true;
      if (seen.insert(next).second) graph().references(next, pending);
    }
    return false;
  }

  [[nodiscard]] std::string type(NodeId node) const { return type_name(graph(), node); }

  /// Adds a dict of these values, which building would give if it were the root.
  NodeId add_dict(const Keys& keys, const std::vector<NodeId>& nodes) {
    std::vector<NodeId> pairs;
    for (std::size_t i = 0; i < keys.size(); ++i)
      pairs.insert(pairs.end(), {document_->graph.add_string(to_bytes(keys[i])), nodes.at(i)});
    return document_->graph.add_container(Kind::dict, pairs);
  }

 private:
  [[nodiscard]] const Graph& graph() const { return document_->graph; }

  /// A key that is no plain value or flat tuple of such values becomes a text that describes it.
  // NOLINTNEXTLINE(misc-no-recursion): it goes one level deep.
  [[nodiscard]] nb::object key(NodeId node, bool outermost) const {
    switch (graph().kind(node)) {
      case Kind::none: return nb::none();
      case Kind::boolean: return nb::bool_(node == Graph::kTrue);
      case Kind::integer: return nb::int_(graph().integer(node));
      case Kind::real: return nb::float_(graph().real(node));
      case Kind::string: return to_key(graph().bytes(node));
      default: break;
    }
    if (!outermost || !graph().is(node, Kind::tuple)) return to_str(text("<{} {}>", type(node), node));
    nb::list items;
    for (const NodeId item : graph().items(node)) items.append(key(item, false));
    return nb::tuple(items);
  }

  Document* document_;
};

}  // namespace

void bind_file_tree(nb::module_& module) {
  nb::class_<FileTree>(module, "FileTree")
      .def(nb::init<PythonDocument&>(), "document"_a, nb::keep_alive<1, 2>())
      .def_prop_ro("root", &FileTree::root)
      .def_prop_ro("is_model", &FileTree::is_model)
      .def("set_root", &FileTree::set_root, "node"_a)
      .def("mapping", &FileTree::mapping, "node"_a)
      .def("sequence", &FileTree::sequence, "node"_a)
      .def("as_key", &FileTree::as_key, "node"_a)
      .def("dense", &FileTree::dense, "node"_a)
      .def("holds_tensor", &FileTree::holds_tensor, "node"_a)
      .def("type", &FileTree::type, "node"_a)
      .def("add_dict", &FileTree::add_dict, "keys"_a, "nodes"_a);
}

}  // namespace ferry::python

// Streams a state dict into tensors that exist already.
#include <algorithm>
#include <set>

#include "graph/tensor_values.h"
#include "graph/values.h"
#include "load/state_match.h"
#include "ops/verify.h"
#include "staged_storages.h"

namespace ferry::python {
namespace {

using Indices = std::vector<std::size_t>;

class State {
 public:
  /// Each slot is (key, shape or None, tie, optional).
  State(Held& held, const nb::list& slots, bool strict, std::string_view lead) : document_(&held.document) {
    for (const nb::handle slot : slots) {
      slots_.push_back({to_bytes(slot[0]), nb::cast<std::optional<std::vector<std::int64_t>>>(slot[1]),
                        nb::cast<std::uint64_t>(slot[2]), nb::cast<bool>(slot[3])});
    }
    match_ = match_state(*document_, slots_, strict, lead);
  }

  [[nodiscard]] const StateMatch& match() const { return match_; }

  /// For each slot: None without a value, "" if that has to be built as an object, else its dtype.
  [[nodiscard]] std::vector<std::optional<std::string_view>> offers() const {
    const Graph& graph = document_->graph;
    std::vector<std::optional<std::string_view>> dtypes;
    for (const NodeId node : match_.values) {
      const bool plain = graph.is(node, Kind::tensor) && graph.tensor(node).kind == TensorKind::dense &&
                         has_plain_values(graph.tensor(node));
      dtypes.push_back(node == kNoNode ? std::nullopt
                                       : std::optional(plain ? to_string(graph.tensor(node).dtype) : ""));
    }
    return dtypes;
  }

  [[nodiscard]] std::vector<std::int64_t> shape(std::size_t index) const {
    return {tensor(index).shape.begin(), tensor(index).shape.end()};
  }

  /// Leaves the document with a state dict of only these slots and these unexpected keys. The other slots can
  /// still be streamed.
  void narrow(const Indices& indices, const nb::list& unexpected) {
    Graph& graph = document_->graph;
    std::vector<NodeId> pairs = pairs_named(unexpected);
    for (const std::size_t i : indices)
      pairs.insert(pairs.end(), {graph.add_string(slots_.at(i).key), match_.values.at(i)});
    std::vector<NodeId> state;
    const NodeId attributes =
        graph.is(document_->root, Kind::object) ? graph.object(document_->root).state : kNoNode;
    if (const NodeId metadata = graph.find(attributes, "_metadata"); metadata != kNoNode)
      state = {graph.add_string("_metadata"), metadata};
    document_->root = graph.add_object({.callable = graph.add_global("collections", "OrderedDict"),
                                        .args = Graph::kEmptyTuple,
                                        .pairs = graph.add_container(Kind::dict, pairs),
                                        .state = graph.add_container(Kind::dict, state)});
  }

  void verify(const Indices& indices) const {
    std::vector<StorageId> ids = storages(indices);
    std::ranges::sort(ids);
    ids.erase(std::unique(ids.begin(), ids.end()), ids.end());
    require_intact(*document_, ids, check_signals);
  }

  void read(const Indices& indices, const std::vector<std::uintptr_t>& addresses) const {
    std::vector<std::byte*> destinations(addresses.size());
    std::ranges::transform(addresses, destinations.begin(), to_pointer);
    read_storages(*document_, storages(indices), blobs(indices), destinations,
                  {.verify = false, .progress = check_signals});
  }

  [[nodiscard]] StagedStorages windows(const Indices& indices) const {
    return {document_, storages(indices), StagedReader(blobs(indices), false)};
  }

 private:
  /// The state dict's keys that are among `names`, each followed by its value.
  [[nodiscard]] std::vector<NodeId> pairs_named(const nb::list& names) const {
    std::vector<NodeId> pairs;
    if (names.empty()) return pairs;
    std::set<std::string, std::less<>> wanted;
    for (const nb::handle name : names) wanted.insert(to_bytes(name));
    const Graph& graph = document_->graph;
    const std::span<const NodeId> all = graph.items(graph.mapping(document_->root));
    for (std::size_t i = 0; i < all.size(); i += 2) {
      if (graph.is(all[i], Kind::string) && wanted.contains(graph.bytes(all[i])))
        pairs.insert(pairs.end(), {all[i], all[i + 1]});
    }
    return pairs;
  }

  [[nodiscard]] const Tensor& tensor(std::size_t index) const {
    return document_->graph.tensor(match_.values.at(index));
  }

  [[nodiscard]] std::vector<StorageId> storages(const Indices& indices) const {
    std::vector<StorageId> ids;
    for (const std::size_t i : indices) ids.push_back(tensor(i).storage);
    return ids;
  }

  [[nodiscard]] std::vector<Blob> blobs(const Indices& indices) const {
    std::vector<Blob> values;
    for (const std::size_t i : indices) values.push_back(row_major_values(*document_, tensor(i)).blob);
    return values;
  }

  Document* document_;
  std::vector<StateSlot> slots_;
  StateMatch match_;
};

nb::list to_list(const std::vector<std::string>& keys) {
  nb::list list;
  for (const std::string& key : keys) list.append(to_str(key));
  return list;
}

}  // namespace

void bind_state(nb::module_& module) {
  using Released = nb::call_guard<nb::gil_scoped_release>;
  nb::class_<State>(module, "State")
      .def(nb::init<Held&, const nb::list&, bool, std::string_view>(), nb::keep_alive<1, 2>())
      .def_prop_ro("missing", [](const State& state) { return to_list(state.match().missing); })
      .def_prop_ro("unexpected", [](const State& state) { return to_list(state.match().unexpected); })
      .def("offers", &State::offers)
      .def("shape", &State::shape)
      .def("narrow", &State::narrow)
      .def("verify", &State::verify, Released())
      .def("read", &State::read, Released())
      .def("windows", &State::windows, nb::keep_alive<0, 1>(), Released());
}

}  // namespace ferry::python

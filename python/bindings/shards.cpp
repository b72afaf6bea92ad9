// Binds the writing and the reading of one rank's shards.
#include <algorithm>

#include "graph/rank_parts.h"
#include "graph/values.h"
#include "load/shard_reader.h"
#include "load/state_reader.h"
#include "ops/shared_save.h"
#include "records.h"
#include "staged_storages.h"

namespace ferry::python {

/// Describes a tensor of the file whose data the ranks write.
struct SharedTensor {
  DType dtype = DType::float32;
  std::vector<std::int64_t> shape;
  bool parameter = false;
  bool requires_grad = false;
};

template <>
struct Record<SharedTensor> {
  using T = SharedTensor;
  static constexpr auto kClass = python_class("tensorferry._torch.shard_rows.SharedTensor");
  static constexpr std::tuple kFields{Field{"dtype", &T::dtype}, Field{"shape", &T::shape},
                                      Field{"parameter", &T::parameter},
                                      Field{"requires_grad", &T::requires_grad}};
};

template <>
struct Record<MeshPlacement> {
  using T = MeshPlacement;
  static constexpr auto kClass = python_class("tensorferry._torch.shard_rows.MeshPlacement");
  static constexpr std::tuple kFields{Field{"dim", &T::dim}, Field{"ranks", &T::ranks},
                                      Field{"coordinate", &T::coordinate},
                                      Field{"split_factor", &T::split_factor}};
};

template <>
struct Record<OwnShard> {
  using T = OwnShard;
  static constexpr auto kClass = python_class("tensorferry._torch.shard_rows.OwnShard");
  static constexpr std::tuple kFields{Field{"number", &T::number}, Field{"offset", &T::offset},
                                      Field{"whole_shape", &T::whole_shape},
                                      Field{"placements", &T::placements}, Field{"copy", &T::copy}};
};

template <>
struct Record<WantedShard> {
  using T = WantedShard;
  static constexpr auto kClass = python_class("tensorferry._torch.shard_rows.WantedShard");
  static constexpr std::tuple kFields{Field{"tensor", &T::tensor}, Field{"placements", &T::placements},
                                      Field{"mesh", &T::mesh}, Field{"target", &T::target}};
};

namespace {

using Reports = std::vector<nb::bytes>;
using ShardIndices = std::vector<std::size_t>;

std::vector<std::string_view> views_of(const Reports& reports) {
  std::vector<std::string_view> views(reports.size());
  std::ranges::transform(reports, views.begin(), as_view);
  return views;
}

nb::bytes as_python_bytes(const std::string& bytes) { return nb::bytes(bytes.data(), bytes.size()); }

/// The document was captured with a pickled call `StandIn(number)` in the place of each shared tensor.
void make_shared_save(SharedSave* save, PythonDocument& wrapper, const std::vector<SharedTensor>& tensors,
                      const SharedTarget& target) {
  const nb::gil_scoped_release released;
  Graph& graph = wrapper.document.graph;
  std::vector<StorageId> storages;
  storages.reserve(tensors.size());
  for (const SharedTensor& tensor : tensors)
    storages.push_back(
        add_shared_storage(wrapper.document, element_count(tensor.shape) * item_size(tensor.dtype)));
  for (const NodeId node : reachable_nodes(wrapper.document)) {
    if (!graph.is_call(node, "tensorferry.distributed._plan", "StandIn")) continue;
    const auto number = static_cast<std::size_t>(graph.integer(graph.items(graph.object(node).args).front()));
    const SharedTensor& tensor = tensors.at(number);
    graph.replace(node, graph.add_tensor({.dtype = tensor.dtype,
                                          .requires_grad = tensor.requires_grad,
                                          .parameter = tensor.parameter,
                                          .shape = graph.keep(tensor.shape),
                                          .strides = graph.keep(contiguous_strides(tensor.shape)),
                                          .storage = storages[number]}));
  }
  new (save) SharedSave(wrapper.document, storages, target);
}

void bind_shared_save(nb::module_& module) {
  module.def("hidden_name", os::hidden_name);
  nb::class_<SharedTarget>(module, "SharedTarget")
      .def(
          "__init__",
          [](SharedTarget* target, const nb::bytes& path, std::string hidden_name, bool durable) {
            new (target) SharedTarget{as_view(path), std::move(hidden_name), durable};
          },
          "path"_a, "hidden_name"_a, "durable"_a)
      .def(
          "write",
          [](const SharedTarget& target, const PythonDocument& values, const std::vector<OwnShard>& shards) {
            return as_python_bytes(without_gil(
                [&] { return write_own_shards(values.document, shards, target, check_signals); }));
          },
          "values"_a, "shards"_a)
      .def(
          "abandon", [](const SharedTarget& target) { abandon_shared_save(target); }, Released());
  nb::class_<SharedSave>(module, "SharedSave")
      .def("__init__", make_shared_save, "document"_a, "tensors"_a, "target"_a, nb::keep_alive<1, 2>())
      .def("offsets", &SharedSave::offsets)
      .def(
          "add_reports",
          [](SharedSave& save, const Reports& reports) { return save.add_reports(views_of(reports)); },
          "reports"_a)
      .def(
          "commit", [](SharedSave& save) { return save.commit(check_signals); }, Released());
}

void read_shards(const ShardReader& reader, const ShardIndices& indices,
                 const std::vector<std::uintptr_t>& addresses) {
  std::vector<std::byte*> destinations(addresses.size());
  std::ranges::transform(addresses, destinations.begin(), to_pointer);
  reader.read(indices, destinations, check_signals);
}

/// Each of `wanted` names a streamable slot of `state` in place of a node.
ShardReader shards_of_slots(const StateReader& state, std::vector<WantedShard> wanted) {
  for (WantedShard& one : wanted) one.tensor = state.match().values.at(one.tensor);
  return {state.document(), std::move(wanted)};
}

void bind_shard_reader(nb::module_& module) {
  nb::class_<ShardReader>(module, "ShardReader")
      .def(
          "__init__",
          [](ShardReader* reader, const PythonDocument& wrapper, std::vector<WantedShard> wanted) {
            const nb::gil_scoped_release released;
            new (reader) ShardReader(wrapper.document, std::move(wanted));
          },
          "document"_a, "wanted"_a, nb::keep_alive<1, 2>())
      .def_static("of_slots", shards_of_slots, "state"_a, "wanted"_a, nb::keep_alive<0, 1>(), Released())
      .def(
          "verify_whole_tensors",
          [](const ShardReader& reader) { reader.verify_whole_tensors(check_signals); }, Released())
      .def("read", read_shards, "indices"_a, "addresses"_a, Released())
      .def(
          "staged",
          [](const ShardReader& reader, const ShardIndices& indices) {
            return StagedStorages{&reader.document(), reader.storages(indices), reader.staged(indices)};
          },
          "indices"_a, nb::keep_alive<0, 1>(), Released())
      .def("require_unchanged_input", &ShardReader::require_unchanged_input)
      .def("report", [](const ShardReader& reader) {
        return as_python_bytes(without_gil([&] { return reader.report(check_signals); }));
      });
  module.def(
      "check_shard_reports",
      [](const PythonDocument& wrapper, const Reports& reports) {
        check_shard_reports(wrapper.document, views_of(reports));
      },
      "document"_a, "reports"_a);
  module.def(
      "content_number", [](const PythonDocument& wrapper) { return content_number(wrapper.document); },
      "document"_a);
}

}  // namespace

void bind_shards(nb::module_& module) {
  module.def(
      "shard_shape",
      [](const std::vector<std::int64_t>& shape, const std::vector<MeshPlacement>& placements) {
        return Shard(shape, 1, placements).shape();
      },
      "shape"_a, "placements"_a);
  module.def(
      "refuse_rank_parts",
      [](const PythonDocument& wrapper, std::optional<std::int64_t> own_rank) {
        refuse_rank_parts(wrapper.document, own_rank);
      },
      "document"_a, "own_rank"_a.none());
  module.def(
      "unwrap_whole_dtensors", [](PythonDocument& wrapper) { unwrap_whole_dtensors(wrapper.document); },
      "document"_a);
  bind_shared_save(module);
  bind_shard_reader(module);
}

}  // namespace ferry::python

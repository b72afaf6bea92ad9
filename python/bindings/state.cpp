// Binds StateReader, which streams a state dict into tensors that already exist.
#include <algorithm>
#include <unordered_map>

#include "keys.h"
#include "load/state_reader.h"
#include "records.h"
#include "staged_storages.h"

namespace ferry::python {

/// A StateSlot whose key is still a Python string.
struct SlotRow {
  nb::str key;
  std::optional<std::vector<std::int64_t>> shape;
  std::uint64_t tie = 0;
  bool optional = false;
  bool skips_mismatched = false;
};

template <>
struct Record<SlotRow> {
  static constexpr auto kClass = python_class("tensorferry._loading.rows.StateSlot");
  static constexpr std::tuple kFields{Field{"key", &SlotRow::key}, Field{"shape", &SlotRow::shape},
                                      Field{"tie", &SlotRow::tie}, Field{"optional", &SlotRow::optional},
                                      Field{"skips_mismatched", &SlotRow::skips_mismatched}};
};

namespace {

struct FoundState : StateOrigin {
  std::vector<std::string> warnings;
};

using Indices = std::vector<std::size_t>;

void make_state_reader(StateReader* reader, PythonDocument& wrapper, const std::vector<SlotRow>& rows,
                       bool strict, const FoundState& origin) {
  std::vector<StateSlot> slots;
  slots.reserve(rows.size());
  for (const SlotRow& row : rows)
    slots.push_back({to_bytes(row.key), row.shape, row.tie, row.optional, row.skips_mismatched});
  new (reader) StateReader(wrapper.document, std::move(slots), strict, origin, ApiLanguage::python);
}

/// Leaves the state dict at `root`, on the CPU, as the whole document. `keys` are the module's, and `unsaved`
/// are those of its buffers that are not persistent.
FoundState find_state(PythonDocument& wrapper, const std::optional<std::string>& root, const Keys& keys,
                      const Keys& unsaved, std::vector<std::string> keep, std::vector<std::string> drop,
                      std::vector<std::pair<std::string, std::string>> rename) {
  const std::vector<std::string> wanted = from_keys(keys);
  const std::vector<std::string> unwanted = from_keys(unsaved);
  const nb::gil_scoped_release released;
  std::unordered_map<std::string_view, bool> choices;
  for (const std::string& key : unwanted) choices[key] = false;
  for (const std::string& key : wanted) choices[key] = true;
  FoundState found{{root_path_prefix(wrapper.document, root)}, {}};
  const Edits edits{.keep = std::move(keep),
                    .drop = std::move(drop),
                    .map = Device(),
                    .rename = std::move(rename),
                    .root = root};
  found.dropped = dropped_keys(wrapper.document, edits);
  CheckpointState::edit_in_passing(wrapper.checkpoint, edits);
  flatten_to_state_dict(
      wrapper.document,
      [&](const ModuleTensor& tensor) {
        const auto choice = choices.find(tensor.key);
        return choice == choices.end() ? tensor.in_state_dict : choice->second;
      },
      found);
  found.warnings = left_behind_warnings(wrapper.document, found);
  return found;
}

std::vector<std::pair<nb::str, std::string>> mismatched_slots(const StateReader& reader) {
  std::vector<std::pair<nb::str, std::string>> pairs;
  for (const auto& [key, shapes] : reader.match().mismatched) pairs.emplace_back(to_key(key), shapes);
  return pairs;
}

std::optional<DType> streamed_dtype(const StateReader& reader, std::size_t index) {
  const Tensor* tensor = reader.streamable(index);
  return tensor != nullptr ? std::optional(tensor->dtype) : std::nullopt;
}

std::vector<std::int64_t> streamed_shape(const StateReader& reader, std::size_t index) {
  const Tensor* tensor = reader.streamable(index);
  if (tensor == nullptr) throw nb::index_error("this slot cannot be streamed");
  return {tensor->shape.begin(), tensor->shape.end()};
}

void read_to_addresses(const StateReader& reader, const Indices& indices,
                       const std::vector<std::uintptr_t>& addresses) {
  std::vector<std::byte*> destinations(addresses.size());
  std::ranges::transform(addresses, destinations.begin(), to_pointer);
  reader.read(indices, destinations, check_signals);
}

StagedStorages staged_slots(const StateReader& reader, const Indices& indices) {
  return {&reader.document(), reader.storages(indices), reader.staged(indices)};
}

}  // namespace

void bind_state(nb::module_& module) {
  module.def(
      "is_batch_counter", [](const nb::str& key) { return is_batch_counter(to_bytes(key)); }, nb::arg("key"));
  nb::class_<FoundState>(module, "FoundState").def_ro("warnings", &FoundState::warnings);
  module.def("find_state", find_state, nb::arg("document"), nb::arg("root").none(), nb::arg("keys"),
             nb::arg("unsaved"), nb::arg("keep") = nb::tuple(), nb::arg("drop") = nb::tuple(),
             nb::arg("rename") = nb::tuple());
  nb::class_<StateReader>(module, "StateReader")
      .def("__init__", make_state_reader, nb::arg("document"), nb::arg("slots"), nb::arg("strict"),
           nb::arg("origin"), nb::keep_alive<1, 2>())
      .def_prop_ro("missing", [](const StateReader& reader) { return to_keys(reader.match().missing); })
      .def_prop_ro("unexpected", [](const StateReader& reader) { return to_keys(reader.match().unexpected); })
      .def_prop_ro("skipped", [](const StateReader& reader) { return to_keys(reader.match().skipped); })
      .def_prop_ro("mismatched", mismatched_slots)
      .def(
          "has_value",
          [](const StateReader& reader, std::size_t index) {
            return reader.match().values.at(index) != kNoNode;
          },
          nb::arg("index"))
      .def("streamed_dtype", streamed_dtype, nb::arg("index"))
      .def("streamed_shape", streamed_shape, nb::arg("index"))
      .def(
          "narrow",
          [](StateReader& reader, const Indices& indices, const Keys& unexpected) {
            reader.narrow(indices, from_keys(unexpected));
          },
          nb::arg("indices"), nb::arg("unexpected"))
      .def(
          "verify",
          [](const StateReader& reader, const Indices& indices) { reader.verify(indices, check_signals); },
          nb::arg("indices"), Released())
      .def(
          "verify_on_reading",
          [](StateReader& reader, const Indices& indices) {
            reader.verify_on_reading(indices, check_signals);
          },
          nb::arg("indices"), Released())
      .def("require_unchanged_input", &StateReader::require_unchanged_input)
      .def("read", read_to_addresses, nb::arg("indices"), nb::arg("addresses"), Released())
      .def("staged", staged_slots, nb::arg("indices"), nb::keep_alive<0, 1>(), Released());
}

}  // namespace ferry::python

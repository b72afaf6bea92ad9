#include "formats/program/torchscript_input.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/pickle_builtins.h"
#include "formats/program/pickle_patches.h"
#include "formats/program/program_reader.h"
#include "formats/program/script_code.h"
#include "formats/program/string_flow.h"

namespace ferry::detail {
namespace {

class ScriptReader {
 public:
  ScriptReader(const ZipReader& zip, std::string_view folder, Document& document)
      : document_(document),
        graph_(document.graph),
        builder_(zip, folder, Format::torchscript, document),
        records_(builder_.records()) {}

  void read() {
    read_sources();
    document_.root = records_.read_objects(*records_.find("data.pkl"), "data");
    add_section(kConstantsSection, records_.read_objects(*records_.find("constants.pkl"), "constants"));
    if (ProgramRecord* bytecode = records_.find("bytecode.pkl")) read_bytecode(*bytecode);
    if (ProgramRecord* inputs = records_.find("traced_inputs.pkl")) read_traced_inputs(*inputs);
    builder_.finish();
  }

 private:
  using Content = ProgramRecord::Content;

  void add_section(std::string_view name, NodeId node) {
    if (!graph_.is(node, Kind::tuple) && !graph_.is(node, Kind::dict))
      fail_damaged(document_.name, text("its record {}.pkl holds no tuple", name));
    document_.sections.push_back({name, node});
  }

  void read_sources() {
    std::vector<ProgramRecord*> records;
    std::vector<ScriptSource> sources;
    std::vector<ScriptCode> codes;
    for (ProgramRecord& record : records_.all()) {
      if (record.name.ends_with(".debug_pkl") || record.name == "mobile_debug_handles.pkl" ||
          record.name == "callstack_debug_map.pkl")
        record.content = Content::source_ranges;
      if (record.name.starts_with("traced_inputs/")) record.content = Content::values;
      if (!record.name.starts_with("code/") || !record.name.ends_with(".py")) continue;
      records.push_back(&record);
      sources.push_back({script_module_name(record.name), builder_.read_code(record)});
      codes.push_back(scan_script(sources.back().code, document_.name));
      builder_.count_places(codes.back().sites.size() + codes.back().literals.size());
    }
    const bool computes_devices = std::ranges::any_of(codes, &ScriptCode::computes_devices);
    DeviceStrings strings = computes_devices ? find_device_strings(sources, document_.name) : DeviceStrings();
    strings.sources.resize(codes.size());
    document_.program->device_keys = std::move(strings.keys);
    for (std::size_t i = 0; i < codes.size(); ++i) {
      take_device_strings(strings.sources[i], codes[i]);
      add_source(*records[i], codes[i]);
    }
    for (std::size_t i = 0; i < codes.size(); ++i) {
      for (const ScriptCode::Literal& literal : codes[i].literals) {
        // Code that makes no device from text can only compare a bare "cuda" with the type of one.
        const Device& device = literal.patch.saved;
        if (device.is_accelerator() && (computes_devices || device.index()))
          builder_.add_to_code(script_place(records[i]->name, literal.line), graph_.add_string(device.str()));
        device_texts_.erase(device.str());
      }
    }
  }

  /// Turns the literals that become devices into sites, and leaves the others.
  void take_device_strings(const DeviceStrings::Source& strings, ScriptCode& code) {
    for (const auto& [owner, name] : strings.attributes) code.classes[owner].device_attributes.insert(name);
    for (ScriptCode::Literal& literal : std::exchange(code.literals, {})) {
      if (!literal.is_whole || !strings.literals.contains(literal.offset)) {
        code.literals.push_back(std::move(literal));
        continue;
      }
      if (!literal.patch.only_if_moved) device_texts_.insert(literal.patch.saved.str());
      code.sites.push_back({literal.line, {std::move(literal.patch)}});
    }
    std::ranges::stable_sort(code.sites, {}, &ScriptCode::Site::line);
  }

  void add_source(ProgramRecord& record, ScriptCode& code) {
    record.content = Content::code;
    for (ScriptCode::Site& site : code.sites) {
      site.patches.back().node =
          builder_.add_code_device(script_place(record.name, site.line), site.patches.back().saved);
      // Bytecode would go on computing the index.
      if (site.patches.back().only_if_moved && records_.find("bytecode.pkl") != nullptr)
        document_.program->unpatchable.push_back(site.patches.back());
      std::ranges::move(site.patches, std::back_inserter(record.patches));
    }
    std::ranges::sort(record.patches, {}, [](const Patch& patch) { return patch.range.offset; });
    for (const ScriptCode::Binding& bound : code.bindings)
      builder_.require_device(script_place(record.name, bound.line), bound.type, bound.what);
    const std::string module = script_module_name(record.name);
    for (auto& [name, declared] : code.classes) {
      if (!declared.parameters.empty() || !declared.buffers.empty() || !declared.device_attributes.empty())
        document_.program->classes[text("{}\n{}", module, name)] = std::move(declared);
    }
  }

  /// The bytecode is (version, (name, table...)...), and a table is a tuple of (name, value). It is listed as
  /// a dict of dicts, so that a path says which function and table it is in.
  void read_bytecode(ProgramRecord& record) {
    const auto first = static_cast<NodeId>(graph_.size());
    const bool has_own_data = std::ranges::any_of(
        records_.all(), [](const ProgramRecord& other) { return other.name.starts_with("bytecode/"); });
    const NodeId root = records_.read_objects(record, has_own_data ? "bytecode" : "constants", device_texts_);
    for (NodeId node = first, end = static_cast<NodeId>(graph_.size()); node < end; ++node) {
      const std::string_view string = graph_.is(node, Kind::string) ? graph_.bytes(node) : "";
      if (string.starts_with("__torch__.") && string.size() <= 256)
        graph_.replace(node, graph_.add_string(demangled(string)));
      if (string == "aten::cuda")
        builder_.require_device("bytecode", Device::from_tag("cuda"),
                                "bytecode that moves tensors with cuda(), which is only");
    }
    if (!graph_.is(root, Kind::tuple)) return add_section(kBytecodeSection, root);
    std::vector<NodeId> functions;
    std::uint64_t members = 0;
    for (const NodeId function : graph_.items(root)) {
      const std::string name =
          text("{}#{}",
               is_named(function) ? graph_.bytes(graph_.items(function).front()).substr(0, 256) : "version",
               functions.size() / 2);
      functions.insert(functions.end(), {graph_.add_string(name),
                                         is_named(function) ? tables_of(function, members) : function});
    }
    add_section(kBytecodeSection, graph_.add_container(Kind::dict, functions));
  }

  [[nodiscard]] bool is_named(NodeId node) const {
    return graph_.is(node, Kind::tuple) && graph_.items(node).size() >= 2 &&
           graph_.is(graph_.items(node).front(), Kind::string);
  }

  /// Returns the function as it is if it has some other form. `members` counts the work on all functions.
  NodeId tables_of(NodeId function, std::uint64_t& members) {
    std::vector<NodeId> pairs;
    for (const NodeId table : graph_.items(function).subspan(1)) {
      if (!graph_.is(table, Kind::tuple)) return function;
      if ((members += 1 + graph_.items(table).size()) > kMaxNodes)
        fail_limit(document_.name, "its bytecode has too many tables");
      for (const NodeId member : graph_.items(table)) {
        if (!is_named(member) || graph_.items(member).size() != 2) return function;
        pairs.insert(pairs.end(), graph_.items(member).begin(), graph_.items(member).end());
      }
    }
    const NodeId dict = graph_.add_container(Kind::dict, pairs);
    merge_repeated_keys(graph_, dict);
    return graph_.items(dict).size() == pairs.size() ? dict : function;
  }

  /// A trace records the shapes and devices of its inputs, but not their values.
  void read_traced_inputs(ProgramRecord& record) {
    PatchedPickle pickle(records_.read(record, kLargePickle), document_);
    for (const NodeId device : pickle.tags_as_devices()) builder_.add_to_code("traced_inputs", device);
    record.content = Content::values;
    record.patches = pickle.finish();
  }

  Document& document_;
  Graph& graph_;
  ProgramBuilder builder_;
  RecordSet& records_;
  /// The source uses these strings only as devices, so the same goes for the bytecode that was made from it.
  ScriptClass::Names device_texts_;
};

}  // namespace

void read_torchscript(const ZipReader& zip, std::string_view folder, Document& document) {
  ScriptReader(zip, folder, document).read();
}

}  // namespace ferry::detail

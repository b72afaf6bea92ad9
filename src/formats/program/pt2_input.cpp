#include "formats/program/pt2_input.h"

#include <algorithm>
#include <array>
#include <set>

#include "base/devices.h"
#include "base/fail.h"
#include "formats/program/device_operators.h"
#include "formats/program/pt2_weights.h"
#include "formats/program/script_code.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kFlatGraph = "serialized_exported_program.json";
constexpr std::string_view kModelsFolder = "models/";
constexpr std::string_view kCompiledFolder = "data/aotinductor/";

/// Lists the devices of one model's graph, and gives its record a patch for each.
class GraphDevices {
 public:
  GraphDevices(ProgramBuilder& builder, Document& document, ProgramRecord& record, std::string model)
      : builder_(builder),
        document_(document),
        record_(record),
        model_(std::move(model)),
        json_(builder.read_code(record), document.name, record.name) {}

  void add_all() {
    record_.content = ProgramRecord::Content::graph;
    visit(json_.root(), {});
    for (auto& [patch, user] : autocasts_) add_autocast(std::move(patch), user);
    std::ranges::sort(record_.patches, {}, [](const Patch& patch) { return patch.range.offset; });
  }

 private:
  /// `user` is the operator that `node` is an argument of, if any.
  void visit(NodeId node, std::string_view user) {  // NOLINT(misc-no-recursion): the nesting is limited.
    const Graph& graph = json_.graph();
    if (const Patch* device = json_.device(node)) return add(*device, user);
    if (!graph.is(node, Kind::dict) && !graph.is(node, Kind::list)) return;
    if (const std::string_view name = json_.operator_name(node); !name.empty()) {
      user = name;
      if (const std::optional<OperatorDevice> bound = operator_device(json_.string(node, "target")))
        builder_.require_device(place(user), bound->type, bound->what);
    }
    if (const NodeId string = json_.find(node, "as_string", Kind::string);
        string != kNoNode && !user.empty() && json_.device(string) == nullptr &&
        known_device(graph.bytes(string)).value_or(Device()).is_accelerator())
      builder_.add_to_code(place(user), document_.graph.add_string(graph.bytes(string)));
    // A subgraph's own tensors are no arguments of the operator that calls it.
    if (json_.find(node, "tensor_values", Kind::dict) != kNoNode) user = {};
    for (const NodeId item : graph.items(node)) visit(item, user);
  }

  [[nodiscard]] std::string place(std::string_view name) const { return text("{}/{}", model_, name); }

  /// The graph records the device of every tensor that it computes. Those on one device are listed as one
  /// value.
  void add(Patch patch, std::string_view user) {
    if (patch.spelling == Patch::Spelling::type) return void(autocasts_.emplace_back(std::move(patch), user));
    if (user.empty()) {
      const auto [shared, is_new] = of_tensors_.try_emplace(patch.saved);
      if (is_new) shared->second = builder_.add_code_device(place("tensor_values"), patch.saved);
      patch.node = shared->second;
    } else {
      patch.node = builder_.add_code_device(place(user), patch.saved);
    }
    record_.patches.push_back(std::move(patch));
  }

  /// The graph asserts the dtypes that an autocast region gave, so the region follows the tensors that it
  /// acted on. One for another type of device had no effect, and has to go on having none.
  void add_autocast(Patch patch, std::string_view user) {
    const auto tensors = of_tensors_.lower_bound(patch.saved);
    if (tensors != of_tensors_.end() && tensors->first.type() == patch.saved.str()) {
      std::tie(patch.saved, patch.node) = *tensors;
      record_.patches.push_back(std::move(patch));
    } else if (patch.saved.is_accelerator()) {
      builder_.add_to_code(place(user), document_.graph.add_string(patch.saved.str()));
    }
  }

  ProgramBuilder& builder_;
  Document& document_;
  ProgramRecord& record_;
  std::string model_;
  ExportJson json_;
  std::map<Device, NodeId> of_tensors_;
  std::vector<std::pair<Patch, std::string_view>> autocasts_;
};

class Pt2Reader {
 public:
  Pt2Reader(const ZipReader& zip, std::string_view folder, Document& document)
      : document_(document),
        graph_(document.graph),
        builder_(zip, folder, Format::pt2, document),
        records_(builder_.records()),
        weights_(builder_, document) {
    // Python's own zip module wrote the older archives, with no folder.
    if (records_.find("archive_format") == nullptr)
      document.program->folder = records_.find(kFlatGraph) != nullptr ? "" : folder;
  }

  void read() {
    for (ProgramRecord& record : records_.all()) {
      const std::string_view name = record.name;
      if (name == kFlatGraph)
        read_flat_model(record);
      else if (name.starts_with(kModelsFolder) && name.ends_with(".json"))
        read_model(record);
      else if (name.starts_with(kCompiledFolder))
        read_compiled(record);
    }
    document_.root = collect(&Model::weights);
    document_.sections = {{kConstantsSection, collect(&Model::constants)},
                          {kSampleInputsSection, collect(&Model::inputs)}};
    builder_.finish();
    note_unexamined();
  }

 private:
  struct Model {
    NodeId weights = Graph::kNone;
    NodeId constants = Graph::kNone;
    NodeId inputs = Graph::kNone;
  };

  /// Returns None if the archive has neither record.
  NodeId read_values(const std::string& saved, const std::string& config = {}) {
    if (ProgramRecord* record = records_.find(saved)) return weights_.read_saved(*record);
    if (config.empty()) return Graph::kNone;
    if (ProgramRecord* record = records_.find(config)) return weights_.read_listed(*record);
    fail_damaged(document_.name, text("its record {} is missing", escaped(config)));
  }

  void read_flat_model(ProgramRecord& graph) {
    GraphDevices(builder_, document_, graph, "model").add_all();
    const auto part = [&](std::string_view name) {
      // The first releases gave these torch.save files the ending of JSON.
      const std::string early = text("serialized_{}.json", name);
      return read_values(records_.find(early) != nullptr ? early : text("serialized_{}.pt", name));
    };
    models_["model"] = {part("state_dict"), part("constants"), part("example_inputs")};
  }

  void read_model(ProgramRecord& graph) {
    const std::string name =
        graph.name.substr(kModelsFolder.size(), graph.name.rfind('.') - kModelsFolder.size());
    GraphDevices(builder_, document_, graph, name).add_all();
    models_[name] = {
        read_values(text("data/weights/{}.pt", name), text("data/weights/{}_weights_config.json", name)),
        read_values(text("data/constants/{}.pt", name),
                    text("data/constants/{}_constants_config.json", name)),
        read_values(text("data/sample_inputs/{}.pt", name))};
  }

  void read_compiled(ProgramRecord& record) {
    const std::string_view within = std::string_view(record.name).substr(kCompiledFolder.size());
    const std::string model(within.substr(0, within.find('/')));
    compiled_.insert(model);
    document_.program->is_compiled = true;
    if (within.ends_with("/weights_config.json")) {
      models_[model + (records_.find(text("models/{}.json", model)) != nullptr ? " (compiled)" : "")]
          .weights = weights_.read_compiled(record);
    } else if (within.ends_with("_metadata.json")) {
      const ExportJson json(builder_.read_code(record), document_.name, record.name);
      const std::string_view type = json.string(json.root(), "AOTI_DEVICE_KEY");
      if (is_plain_tag(type))
        builder_.require_device("aotinductor/" + model, Device::from_tag(Device::from_tag(type).type()),
                                "code that AOTInductor compiled");
    }
  }

  /// Returns the one model's part, or a dict with the part of each model.
  NodeId collect(NodeId Model::*part) {
    std::vector<NodeId> pairs;
    for (const auto& [name, model] : models_) {
      const NodeId node = model.*part;
      if (node == Graph::kNone) continue;
      if (models_.size() == 1 && (graph_.mapping(node) != kNoNode || graph_.is(node, Kind::tuple) ||
                                  graph_.is_call(node, "collections", "OrderedDict")))
        return node;
      pairs.insert(pairs.end(), {graph_.add_string(name), node});
    }
    return graph_.add_container(Kind::dict, pairs);
  }

  void note_unexamined() {
    for (const std::string& model : compiled_)
      document_.unexamined.push_back(
          text("{}{} (compiled code, and any weights within it)", kCompiledFolder, escaped(model)));
    for (const ProgramRecord& record : document_.program->records) {
      const bool may_hold_tensors =
          (record.name.starts_with("data/") && !record.name.starts_with(kCompiledFolder)) ||
          record.name.starts_with("serialized_") || record.name.ends_with(".pt");
      if (record.content == ProgramRecord::Content::other && may_hold_tensors)
        document_.unexamined.push_back(text("{} (an opaque record)", escaped(record.name)));
    }
  }

  Document& document_;
  Graph& graph_;
  ProgramBuilder builder_;
  RecordSet& records_;
  Pt2Weights weights_;
  std::map<std::string, Model> models_;
  std::set<std::string> compiled_;
};

}  // namespace

std::optional<std::string_view> find_pt2_folder(const ZipReader& zip) {
  std::optional<std::string_view> folder;
  for (const ZipEntry& entry : zip.entries()) {
    const std::size_t start = entry.name.rfind('/') + 1;
    const std::string_view file = entry.name.substr(start);
    if (file == "data.pkl") return std::nullopt;
    if (folder || is_macos_metadata(entry.name)) continue;
    if (file == "archive_format" || file == "archive_version" || file == kFlatGraph)
      folder = entry.name.substr(0, start);
    if (const std::size_t at = entry.name.find(kCompiledFolder); at != std::string_view::npos)
      folder = entry.name.substr(0, at);
  }
  return folder;
}

void read_pt2(const ZipReader& zip, std::string_view folder, Document& document) {
  Pt2Reader(zip, folder, document).read();
}

}  // namespace ferry::detail

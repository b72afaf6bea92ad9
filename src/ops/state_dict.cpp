#include "ops/state_dict.h"

#include <algorithm>
#include <unordered_set>

#include "base/fail.h"
#include "base/limits.h"
#include "graph/children.h"
#include "graph/program.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

bool is_pickled_module(const Graph& graph, NodeId node) {
  const auto has_parameters = [&](NodeId dict) { return graph.find(dict, "_parameters") != kNoNode; };
  return has_parameters(node) ||
         (graph.is(node, Kind::object) &&
          std::ranges::any_of(attribute_dicts(graph, graph.object(node).state), has_parameters));
}

/// Walks the submodules depth first. A scripted module has its tensors and submodules as attributes. A
/// pickled one has them in three dicts.
class ModuleWalk {
 public:
  ModuleWalk(const Outline& outline, bool scripted)
      : outline_(outline), graph_(outline.document().graph), scripted_(scripted) {}

  std::vector<ModuleTensor> run() {
    pending_.emplace_back("", 0);
    while (!pending_.empty()) {
      const auto [prefix, module] = std::move(pending_.back());
      pending_.pop_back();
      const auto first_child = std::ssize(pending_);
      scripted_ ? add_scripted(module, prefix) : add_pickled(module, prefix);
      std::reverse(pending_.begin() + first_child, pending_.end());
    }
    return std::move(tensors_);
  }

 private:
  /// Returns the children of an entry, even if the outline lists them under an earlier path to the same
  /// object. A reference back to an enclosing object has none, since following it would never end.
  [[nodiscard]] std::vector<EntryId> contents(EntryId id) {
    if (id == kNoEntry) return {};
    const EntryId first = outline_[id].same_as;
    std::vector<EntryId> children =
        outline_.children(first != kNoEntry && outline_[first].end <= id ? first : id);
    if ((steps_ += children.size()) > kMaxPickleSteps) fail_too_many();
    return children;
  }

  [[noreturn]] void fail_too_many() const {
    fail_limit(outline_.document().name, "it has too many submodules");
  }

  [[nodiscard]] EntryId find(EntryId holder, std::string_view name) {
    for (const EntryId id : contents(holder)) {
      if (outline_[id].segment.is_name(name)) return id;
    }
    return kNoEntry;
  }

  void add_member(EntryId id, const std::string& prefix, bool in_state_dict) {
    const Entry& entry = outline_[id];
    const Kind kind = graph_.kind(entry.node);
    const bool is_module = kind == Kind::dict || (kind == Kind::object && has_contents(graph_, entry.node));
    if (entry.segment.type != Segment::Type::name || (kind != Kind::tensor && !is_module)) return;
    std::string key = prefix + std::string(entry.segment.text);
    modules_ += is_module ? 1 : 0;
    if ((key_bytes_ += key.size() + sizeof(ModuleTensor)) > kMaxPathBytes || modules_ > kMaxNodes / 100)
      fail_too_many();
    if (is_module)
      pending_.emplace_back(key + '.', id);
    else
      tensors_.push_back({std::move(key), entry.node, in_state_dict});
  }

  void add_pickled(EntryId module, const std::string& prefix) {
    std::unordered_set<std::string_view> unsaved;
    for (const EntryId id : contents(find(module, "_non_persistent_buffers_set"))) {
      if (graph_.is(outline_[id].node, Kind::string)) unsaved.insert(graph_.bytes(outline_[id].node));
    }
    for (const std::string_view table : {"_parameters", "_buffers", "_modules"}) {
      for (const EntryId id : contents(find(module, table))) {
        if (table != "_buffers" || !unsaved.contains(outline_[id].segment.text)) add_member(id, prefix, true);
      }
    }
  }

  /// Only the code says which attributes are parameters and buffers. Without it they all count.
  void add_scripted(EntryId module, const std::string& prefix) {
    static const ScriptClass kNothing;
    const ScriptClass* declared = &kNothing;
    const Program* program = outline_.document().program.get();
    const NodeId node = outline_[module].node;
    if (program != nullptr && graph_.is(node, Kind::object) &&
        graph_.is(graph_.object(node).callable, Kind::global)) {
      const auto found = program->classes.find(graph_.bytes(graph_.object(node).callable));
      if (found != program->classes.end()) declared = &found->second;
    }
    std::vector<EntryId> members = contents(module);
    const auto others = std::stable_partition(members.begin(), members.end(), [&](EntryId id) {
      return declared->parameters.contains(outline_[id].segment.text);
    });
    for (auto id = members.begin(); id != members.end(); ++id)
      add_member(*id, prefix,
                 program == nullptr || id < others || declared->buffers.contains(outline_[*id].segment.text));
  }

  const Outline& outline_;
  const Graph& graph_;
  bool scripted_;
  std::vector<std::pair<std::string, EntryId>> pending_;  ///< Each module has the prefix of its keys.
  std::vector<ModuleTensor> tensors_;
  std::uint64_t steps_ = 0;
  std::uint64_t modules_ = 0;
  std::uint64_t key_bytes_ = 0;
};

bool is_state_dict(const Graph& graph, NodeId node) {
  const NodeId dict = graph.mapping(node);
  if (dict == kNoNode) return graph.is_call(node, "collections", "OrderedDict");
  const std::span<const NodeId> pairs = graph.items(dict);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    if (!graph.is(pairs[i], Kind::string)) return false;
    // A quantized layer's packed weights and a module's extra state are no tensors.
    const std::string_view key = graph.bytes(pairs[i]);
    if (!graph.is(pairs[i + 1], Kind::tensor) && key.find("_packed_params") == std::string_view::npos &&
        !key.ends_with("_extra_state"))
      return false;
  }
  return true;
}

[[noreturn]] void fail_no_module(const Outline& outline) {
  const Document& document = outline.document();
  std::vector<std::string> roots;
  for (EntryId id = 1; id < outline.size() && roots.size() < 5;) {
    const NodeId node = outline[id].node;
    const bool found = outline[id].slot != Entry::Slot::field && outline[id].end > id + 1 &&
                       (is_pickled_module(document.graph, node) || is_state_dict(document.graph, node));
    if (found) roots.push_back(outline.path(id));
    id = found || (outline[id].parent == 0 && outline[id].slot == Entry::Slot::field) ? outline[id].end
                                                                                      : id + 1;
  }
  fail(ErrorKind::unsupported,
       text("{} holds a {}, which is neither a module nor a state dict.", document.name,
            type_name(document.graph, document.root)),
       roots.empty() ? "Choose the weights with --root or --keep instead."
                     : text("Choose what to take with --root {} as well.{}", shell_quoted(roots.front()),
                            roots.size() > 1 ? text(" It has {}.", listed(roots)) : ""));
}

/// `state_dict()` detaches each tensor, which leaves neither a Parameter nor attributes.
void detach(Graph& graph, NodeId node, Transaction& transaction) {
  if (!graph.is(node, Kind::tensor)) return;
  Tensor tensor = graph.tensor(node);
  tensor.parameter = tensor.requires_grad = false;
  tensor.hooks = kNoNode;
  if (tensor.subclass == kNoNode || graph.is_global(tensor.subclass, "torch", "Tensor"))
    tensor.subclass = tensor.state = kNoNode;
  transaction.assign(graph.tensor(node), tensor);
}

}  // namespace

ModuleLayout module_layout(const Document& document) {
  const Graph& graph = document.graph;
  const bool has_members = graph.is(document.root, Kind::object) || graph.is(document.root, Kind::dict);
  if (document.format == Format::torchscript && has_members) return ModuleLayout::scripted_module;
  return is_pickled_module(graph, document.root) ? ModuleLayout::pickled_module : ModuleLayout::dict;
}

std::vector<ModuleTensor> module_tensors(const Outline& outline, ModuleLayout layout) {
  return ModuleWalk(outline, layout == ModuleLayout::scripted_module).run();
}

std::vector<std::string> tensors_left_behind(const Outline& outline, std::span<const NodeId> taken) {
  const Graph& graph = outline.document().graph;
  std::unordered_set<StorageId> storages;
  const std::unordered_set<NodeId> nodes(taken.begin(), taken.end());
  for (const NodeId node : taken) storages.insert(own_storage(graph, node));
  storages.erase(kNoStorage);
  std::vector<std::string> paths;
  bool in_constants = false;
  for (EntryId id = 0; id < outline.size();) {
    const Entry& entry = outline[id];
    const bool is_section =
        id != 0 && entry.parent == 0 && entry.slot == Entry::Slot::field && entry.segment.text != "state";
    if (is_section) in_constants = entry.segment.text == kConstantsSection;
    const bool skipped = (is_section && !in_constants) || nodes.contains(entry.node);
    if (!skipped && graph.is(entry.node, Kind::tensor) &&
        !storages.contains(own_storage(graph, entry.node)) &&
        !(in_constants && graph.tensor(entry.node).shape.empty()))
      paths.push_back(outline.path(id));
    id = skipped ? entry.end : id + 1;
  }
  return paths;
}

void replace_program(Document& document, NodeId root, Transaction& transaction) {
  transaction.assign(document.root, root);
  if (!document.program) return;
  transaction.assign(document.program, {});
  transaction.assign(document.sections, {});
  transaction.assign(document.attachments, {});
}

void extract_state_dict(Document& document, Transaction& transaction, EditReport& report) {
  Graph& graph = document.graph;
  const Outline outline(document);
  const ModuleLayout layout = module_layout(document);
  std::vector<NodeId> pairs;
  if (layout != ModuleLayout::dict) {
    for (const ModuleTensor& tensor : module_tensors(outline, layout)) {
      if (tensor.in_state_dict) pairs.insert(pairs.end(), {graph.add_string(tensor.key), tensor.node});
    }
  } else if (!is_state_dict(graph, document.root)) {
    fail_no_module(outline);
  } else if (!document.program) {
    return;
  } else if (const NodeId dict = graph.mapping(document.root); dict != kNoNode) {
    pairs.assign(graph.items(dict).begin(), graph.items(dict).end());
  }
  const std::vector<std::string> left = tensors_left_behind(outline, pairs);
  if (pairs.empty() && (!left.empty() || (document.program && document.program->is_compiled))) {
    fail(ErrorKind::unsupported,
         text("{} has an empty state dict: its weights are frozen, packed or compiled in, and no longer have "
              "their names.",
              document.name),
         "Take the state dict of the model from before that step.");
  }
  if (!left.empty()) {
    report.warnings.push_back(
        text("The state dict of {} leaves out {}, as state_dict() leaves out constants, packed weights and "
             "plain attributes.",
             document.name, listed(left)));
  }
  for (const NodeId node : pairs) detach(graph, node, transaction);
  replace_program(document,
                  graph.add_object({.callable = graph.add_global("collections", "OrderedDict"),
                                    .args = Graph::kEmptyTuple,
                                    .pairs = graph.add_container(Kind::dict, pairs)}),
                  transaction);
}

}  // namespace ferry::detail

#include "ops/weights_only.h"

#include <algorithm>
#include <array>
#include <map>
#include <unordered_map>

#include "base/dtype_table.h"
#include "base/paths.h"
#include "base/text.h"
#include "codec/pickle_opcodes.h"
#include "graph/outline.h"
#include "graph/program.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr auto kStockOpcodes = std::to_array<Op>(
    {Op::proto,      Op::stop,        Op::global, Op::reduce,     Op::newobj,      Op::build,
     Op::mark,       Op::binpersid,   Op::append, Op::appends,    Op::setitem,     Op::setitems,
     Op::tuple,      Op::tuple1,      Op::tuple2, Op::tuple3,     Op::empty_tuple, Op::empty_list,
     Op::empty_dict, Op::empty_set,   Op::none,   Op::newtrue,    Op::newfalse,    Op::binint,
     Op::binint1,    Op::binint2,     Op::long1,  Op::binfloat,   Op::binunicode,  Op::short_binstring,
     Op::binget,     Op::long_binget, Op::binput, Op::long_binput});

constexpr auto kStockGlobals = std::to_array<std::string_view>({
    "_codecs.encode",
    "builtins.bytearray",
    "builtins.complex",
    "builtins.set",
    "collections.Counter",
    "collections.OrderedDict",
    "torch.Size",
    "torch.Tensor",
    "torch.device",
    "torch.nn.parameter.Parameter",
    "torch.per_channel_affine",
    "torch.per_channel_affine_float_qparams",
    "torch.per_channel_symmetric",
    "torch.per_tensor_affine",
    "torch.per_tensor_symmetric",
    "torch.serialization._get_layout",
    "torch.storage.TypedStorage",
    "torch.storage.UntypedStorage",
    "torch._tensor._rebuild_from_type_v2",
    "torch._utils._rebuild_device_tensor_from_cpu_tensor",
    "torch._utils._rebuild_device_tensor_from_numpy",
    "torch._utils._rebuild_meta_tensor_no_storage",
    "torch._utils._rebuild_parameter",
    "torch._utils._rebuild_parameter_with_state",
    "torch._utils._rebuild_qtensor",
    "torch._utils._rebuild_sparse_tensor",
    "torch._utils._rebuild_tensor",
    "torch._utils._rebuild_tensor_v2",
    "torch._utils._rebuild_tensor_v3",
    "torch._utils._rebuild_wrapper_subclass",
});

std::string dotted_name(std::string_view global) {
  std::string name(global);
  std::ranges::replace(name, '\n', '.');
  return name;
}

bool is_stock_global(std::string_view dotted) {
  if (std::ranges::count(kStockGlobals, dotted) > 0) return true;
  const std::string_view module = dotted.substr(0, dotted.rfind('.'));
  const std::string_view name = dotted.substr(module.size() + 1);
  if (module == "torch" && find_dtype(&DTypeFacts::name, name)) return true;
  if (const std::optional<DType> stored = find_dtype(&DTypeFacts::storage_class, name))
    return module == "torch" || (module == "torch.cuda" && facts(*stored).family != Family::quantized);
  return is_legacy_tensor_type(module, name);
}

/// Says why `torch.load` does not open this kind of file at all, or returns an empty string.
std::string format_obstacle(const Document& document) {
  if (document.program) return text("torch.load does not open {} under weights_only", program_noun(document));
  if (document.origin.archive) return "torch.load does not open an archive";
  if (document.origin.compression != Compression::none) return "torch.load does not open a compressed file";
  if (document.format == Format::torch_zip && document.trailing_bytes > 0)
    return "it holds more than one save, or other bytes after the zip file's end";
  if (document.vocabulary.is_misplaced)
    return "torch.load opens only a zip file with a version and all records in one folder";
  switch (document.format) {
    case Format::pickle: return "torch.load does not open a plain pickle";
    case Format::joblib: return "torch.load does not open a joblib file";
    case Format::dcp: return "torch.load does not open a distributed checkpoint";
    default: return {};
  }
}

bool has_stock_opcodes(const PickleVocabulary& vocabulary) {
  std::array<bool, 256> others = vocabulary.opcodes;
  for (const Op op : kStockOpcodes) others.at(static_cast<std::uint8_t>(op)) = false;
  return std::ranges::count(others, true) == 0;
}

/// Returns the globals that a node is, calls or is an instance of.
std::array<NodeId, 2> globals_of(const Graph& graph, NodeId node) {
  if (graph.is(node, Kind::object)) return {graph.object(node).callable, graph.object(node).setter};
  if (graph.is(node, Kind::tensor)) return {graph.tensor(node).subclass, graph.tensor(node).rebuild};
  return {node, kNoNode};
}

/// Returns the value that an entry is part of, if it is only among the arguments or the state of a call.
EntryId outside_calls(const Outline& outline, EntryId id) {
  EntryId outermost = id;
  for (; id != 0; id = outline[id].parent) {
    if (outline[id].slot == Entry::Slot::field) outermost = outline[id].parent;
  }
  return outermost;
}

/// Adds one violation for each path that is the first to need some of the `refused` globals.
void place_globals(const Document& document, std::set<std::string> refused, CheckReport::File& file) {
  const Graph& graph = document.graph;
  std::unordered_multimap<NodeId, std::string> first_uses;
  std::set<std::string> unseen = refused;
  for (const NodeId node : reachable_nodes(document, Reach::own_file)) {
    for (const NodeId global : globals_of(graph, node)) {
      if (!graph.is(global, Kind::global)) continue;
      if (auto name = unseen.extract(dotted_name(graph.bytes(global))))
        first_uses.emplace(node, name.value());
    }
  }
  const Outline outline(document, {.wants = [&](NodeId node) { return first_uses.contains(node); }});
  std::map<EntryId, std::vector<std::string>> needs;
  for (EntryId id = 0; id < outline.size(); ++id) {
    for (auto [use, end] = first_uses.equal_range(outline[id].node); use != end; ++use) {
      if (refused.erase(use->second) > 0) needs[outside_calls(outline, id)].push_back(escaped(use->second));
    }
  }
  for (const std::string& name : refused) needs[kNoEntry].push_back(escaped(name));
  for (auto& [id, names] : needs) {
    std::ranges::sort(names);
    file.violations.push_back({CheckRule::weights_only, id == kNoEntry ? "" : outline.path(id),
                               "needs " + listed(names, names.size())});
  }
}

}  // namespace

void check_file_name(const Document& document, CheckReport::File& file) {
  const std::string_view name =
      std::string_view(document.name).substr(document.name.find_last_of(kPathSeparators) + 1);
  // A pipe or a blob of a cache has no extension, and will be loaded under another name.
  if (name.find('.') == std::string_view::npos) return;
  const bool is_named_so = name.substr(0, name.find('?')).ends_with(".safetensors");
  if (document.format == (is_named_so ? Format::torch_zip : Format::safetensors)) {
    file.violations.push_back(
        {CheckRule::weights_only,
         {},
         text("it is {}, and torch.load goes by whether the name ends in .safetensors, so rename it",
              to_string(document.format))});
  }
}

void check_weights_only(const Document& document, CheckReport::File& file) {
  const auto refuse = [&](std::string cause) {
    file.violations.push_back({CheckRule::weights_only, {}, std::move(cause)});
  };
  if (std::string obstacle = format_obstacle(document); !obstacle.empty()) return refuse(std::move(obstacle));
  const Graph& graph = document.graph;
  const auto is_undecodable = [&](NodeId node) {
    return graph.is(node, Kind::old_string) && !is_utf8(graph.bytes(node));
  };
  if (document.vocabulary.is_legacy) {
    refuse("it is in the legacy format, which PyTorch 2.16 reads only with weights_only=False");
  } else if (!has_stock_opcodes(document.vocabulary)) {
    refuse("its pickle has opcodes that PyTorch reads only with weights_only=False");
  } else if (std::ranges::any_of(reachable_nodes(document, Reach::own_file), is_undecodable)) {
    refuse("it has Python 2 strings that are not UTF-8");
  }
  std::set<std::string> refused;
  for (const std::string& global : document.vocabulary.globals) {
    if (std::string name = dotted_name(global); !is_stock_global(name)) refused.insert(std::move(name));
  }
  for (const std::string& name : refused) file.classes.push_back(escaped(name));
  if (!refused.empty()) place_globals(document, std::move(refused), file);
}

}  // namespace ferry::detail

#include "load/sanitized_pickle.h"

#include <algorithm>
#include <unordered_map>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/nested/nested_output.h"
#include "formats/torch/host_copies.h"
#include "formats/torch/tensor_writer.h"
#include "graph/outline.h"
#include "graph/program.h"
#include "graph/values.h"
#include "io/sources/layout_source.h"
#include "load/allowlist.h"

namespace ferry::detail {
namespace {

using Unknown = SanitizeOptions::Unknown;

/// Returns true for a dtype that every supported PyTorch accepts through DLPack.
bool supports_dlpack(DType dtype) {
  return !facts(dtype).storage_class.empty() && facts(dtype).family != Family::quantized;
}

bool is_whole(const Tensor& tensor, const Storage& storage) {
  const bool plain = tensor.kind == TensorKind::dense && !tensor.conjugate && !tensor.negative &&
                     !data_requires_grad(tensor) && tensor.backend_metadata == kNoNode &&
                     (tensor.parameter || tensor.hooks == kNoNode);
  return plain && storage.device.is_cpu() && supports_dlpack(tensor.dtype) && storage.blob.size() > 0 &&
         viewed_bytes(tensor).size == storage.blob.size();
}

std::vector<NodeId> find_whole_tensors(const Document& document) {
  const Graph& graph = document.graph;
  std::vector<NodeId> whole(document.storages.size(), kNoNode);
  std::vector<bool> used(document.storages.size());
  for (const NodeId node : reachable_nodes(document, Reach::own_file)) {
    const StorageId id = own_storage(graph, node);
    if (id == kNoStorage) continue;
    whole[id] =
        !used[id] && graph.is(node, Kind::tensor) && is_whole(graph.tensor(node), document.storages[id])
            ? node
            : kNoNode;
    used[id] = true;
  }
  return whole;
}

/// Records a node that the options do not allow to be built, and the global that it needs.
struct Refusal {
  NodeId node;
  NodeId global;
};

class SanitizingWriter final : public TensorWriter {
 public:
  SanitizingWriter(const Document& document, const SanitizeOptions& options, const std::vector<NodeId>& whole)
      : TensorWriter(document, {.native_bytes = true, .call_setters = options.unknown == Unknown::import}),
        options_(options),
        whole_(whole) {}

  [[nodiscard]] const std::vector<Refusal>& refusals() const { return refusals_; }
  [[nodiscard]] std::vector<SourcePtr> take_large_bytes() { return std::move(large_bytes_); }

 private:
  void builder(std::string_view name) { global("ferry", name); }

  [[nodiscard]] bool is_trusted(NodeId global) const {
    if (options_.unknown == Unknown::import) return true;
    // A member that getattr fetches is real only if getattr and each class on the way are trusted too.
    for (NodeId node = global;; node = graph().items(graph().object(node).args).front()) {
      const std::optional<GlobalName> named = global_named_by(graph(), node);
      if (!named || !options_.trusted.contains(text("{}.{}", named->module, named->name))) return false;
      if (graph().is(node, Kind::global)) return true;
      if (!options_.trusted.contains("builtins.getattr")) return false;
    }
  }

  /// Pushes the global itself if `real` is true, and otherwise its placeholder.
  void emit_global(NodeId global, bool real) {
    builder(real ? "resolve" : "inert_global");
    literal(graph().global_module(global));
    literal(graph().global_name(global));
    op(Op::tuple2);
    op(Op::reduce);
  }

  void emit(NodeId node) override {
    check_keys(node);
    if (graph().is(node, Kind::object)) return emit_call(node);
    if (graph().is(node, Kind::file)) return emit_large_bytes(node);
    if (!graph().is(node, Kind::global)) return TensorWriter::emit(node);
    const bool real = is_allowed_value(graph(), node) || is_trusted(node);
    if (!real) refusals_.push_back({node, node});
    emit_global(node, real);
    created(node);
  }

  /// Pushes the object through which the builders read a large bytes value.
  void emit_reader(NodeId node) {
    SourcePtr bytes = bytes_source(document(), node);
    if (graph().file(node).root != kNoNode) {
      // An edit may have changed the file. The checksums of its storages are then verified as it is
      // rewritten.
      const Layout layout = plan_bytes(document(), node).layout;
      if (!layout.literals().empty())
        bytes = memory_source(document().name, read_layout(document().name, layout));
    }
    integer(static_cast<std::int64_t>(document().storages.size() + large_bytes_.size()));
    op(Op::binpersid);
    large_bytes_.push_back(std::move(bytes));
  }

  void emit_large_bytes(NodeId node) {
    builder(graph().file(node).is_bytearray ? "read_bytearray" : "read_bytes");
    emit_reader(node);
    op(Op::tuple1);
    op(Op::reduce);
    created(node);
  }

  void check_keys(NodeId node) {
    const bool is_set = graph().is(node, Kind::set) || graph().is(node, Kind::frozenset);
    const NodeId container = is_set ? node : graph().mapping(node);
    if (container == kNoNode) return;
    const std::span<const NodeId> items = graph().items(container);
    for (std::size_t i = 0; i < items.size(); i += is_set ? 1 : 2)
      check_hashable(graph(), items[i], hash_budget_, document().name);
  }

  void emit_call(NodeId node) {
    const Object& call = graph().object(node);
    switch (check_allowlist(graph(), node)) {
      case Allowed::as_written:
        emit_global(call.callable, true);
        value(call.args);
        op(call.call == Object::Call::newobj ? Op::newobj : Op::reduce);
        created(node);
        return fill_object(node);
      case Allowed::numpy_dtype: return emit_numpy(node, "numpy_dtype", {call.args, call.state});
      case Allowed::numpy_array: return emit_array(node, "numpy_array", call.state, 4);
      case Allowed::numpy_buffer: return emit_array(node, "numpy_buffer", call.args, 0);
      case Allowed::numpy_scalar: return emit_numpy(node, "numpy_scalar", {call.args});
      case Allowed::no: break;
    }
    if (options_.unknown == Unknown::import) return TensorWriter::emit(node);
    emit_guarded_call(node, is_trusted(call.callable) && call.setter == kNoNode);
  }

  void emit_numpy(NodeId node, std::string_view name, std::initializer_list<NodeId> args) {
    builder(name);
    for (const NodeId arg : args) value(arg);
    close_tuple(args.size());
    op(Op::reduce);
    created(node);
  }

  /// Writes `name(parts)`. Large data, at the position `data` of that tuple, is passed as its reader.
  void emit_array(NodeId node, std::string_view name, NodeId parts, std::size_t data) {
    const std::span<const NodeId> items = graph().items(parts);
    if (!graph().is(items[data], Kind::file)) return emit_numpy(node, name, {parts});
    builder(name);
    open_tuple(items.size());
    for (std::size_t i = 0; i < items.size(); ++i) i == data ? emit_reader(items[i]) : value(items[i]);
    close_tuple(items.size());
    op(Op::tuple1);
    op(Op::reduce);
    created(node);
  }

  /// Writes trusted_call(callable, args, kwargs, is_newobj, has_contents) or inert_call(callable, args,
  /// kwargs, is_newobj, setter).
  void emit_guarded_call(NodeId node, bool trusted) {
    const Object& call = graph().object(node);
    if (!trusted) refusals_.push_back({node, call.callable});
    builder(trusted ? "trusted_call" : "inert_call");
    op(Op::mark);
    if (graph().is(call.callable, Kind::global)) {
      emit_global(call.callable, trusted);
    } else {
      value(call.callable);
    }
    value(call.args);
    value_or_none(call.kwargs);
    boolean(call.call == Object::Call::newobj);
    if (trusted) {
      boolean(call.state != kNoNode || call.items != kNoNode || call.pairs != kNoNode);
    } else {
      value_or_none(call.setter);
    }
    op(Op::tuple);
    op(Op::reduce);
    created(node);
    fill_object(node);
  }

  void value_or_none(NodeId node) { value(node == kNoNode ? Graph::kNone : node); }

  // Tensors

  /// Returns the class or function that is needed to build the tensor's data if it is not trusted, and
  /// otherwise kNoNode.
  [[nodiscard]] NodeId untrusted_constructor(const Tensor& tensor) const {
    NodeId constructor = kNoNode;
    if (tensor.kind == TensorKind::wrapper) constructor = graph().items(tensor.parts).front();
    if (graph().is(tensor.rebuild, Kind::global) && graph().global_name(tensor.rebuild) == "_rebuild_njt")
      constructor = tensor.rebuild;
    return constructor == kNoNode || is_trusted(constructor) ? kNoNode : constructor;
  }

  [[noreturn]] void fail_crafted_tensor() const {
    fail(ErrorKind::unsafe,
         text("{} holds a tensor whose class or attributes are set in a way that PyTorch never writes.",
              document().name),
         "It may have been made to run code. Only if you trust it, pass weights_only=False.");
  }

  void emit_subclass_rebuilder(NodeId node) override {
    const Tensor& tensor = graph().tensor(node);
    const bool known = tensor.parameter || graph().is_global(tensor.subclass, "torch", "Tensor") ||
                       graph().is_global(tensor.subclass, "torch.nn.parameter", "Parameter");
    if (known && options_.unknown != Unknown::import &&
        (!is_plain_state(graph(), tensor.state) || writes_values(graph(), tensor.state))) {
      fail_crafted_tensor();
    }
    if (tensor.parameter ||
        ((known || is_trusted(tensor.subclass)) && untrusted_constructor(tensor) == kNoNode)) {
      return TensorWriter::emit_subclass_rebuilder(node);
    }
    if (!known && !is_trusted(tensor.subclass)) refusals_.push_back({node, tensor.subclass});
    if (const NodeId constructor = untrusted_constructor(tensor); constructor != kNoNode)
      refusals_.push_back({node, constructor});
    builder(tensor.old_subclass_form ? "inert_tensor_v1" : "inert_tensor");
  }

  void emit_rebuild(const Tensor& tensor) override {
    const std::string_view name = graph().global_name(tensor.rebuild);
    if (tensor.kind == TensorKind::sparse) return builder("sparse");
    if (name == "_rebuild_nested_tensor") return builder("nested");
    const bool real = untrusted_constructor(tensor) == kNoNode;
    if (!real && tensor.subclass == kNoNode) fail_crafted_tensor();
    emit_global(tensor.rebuild, real);
  }

  void emit_persistent_id(StorageId id) {
    integer(id);
    op(Op::binpersid);
  }

  void emit_storage(const StorageRef& storage) override {
    builder("typed_storage");
    emit_persistent_id(storage.id);
    emit_dtype(storage.dtype.value_or(DType::uint8));
    op(Op::tuple2);
    op(Op::reduce);
  }

  [[nodiscard]] bool is_supplied(NodeId node) const {
    const StorageId id = graph().tensor(node).storage;
    return id != kNoStorage && whole_[id] == node;
  }

  void emit_plain_tensor(NodeId node) override {
    is_supplied(node) ? emit_persistent_id(graph().tensor(node).storage)
                      : TensorWriter::emit_plain_tensor(node);
  }

  void emit_dense(Part part, NodeId node) override {
    const Tensor& tensor = graph().tensor(node);
    if (part == Part::function) return builder(is_supplied(node) ? "supplied" : "view");
    op(Op::mark);
    emit_persistent_id(tensor.storage);
    if (!is_supplied(node)) {
      const Storage& storage = document().storages[tensor.storage];
      emit_dtype(tensor.dtype);
      integer(tensor.offset);
      integers(tensor.shape);
      integers(tensor.strides);
      boolean(data_requires_grad(tensor));
      value_or_none(tensor.parameter ? kNoNode : tensor.hooks);
      needs_host_copy(storage) ? literal(storage.device.str()) : op(Op::none);
      emit_lazy_bits(tensor);
    }
    op(Op::tuple);
  }

  const SanitizeOptions& options_;
  const std::vector<NodeId>& whole_;
  std::vector<Refusal> refusals_;
  std::vector<SourcePtr> large_bytes_;
  std::uint64_t hash_budget_ = kMaxPickleSteps;
};

/// Returns one line per refused class, with the paths at which it occurs.
std::string refusal_lines(const Document& document, const std::vector<Refusal>& refusals) {
  constexpr std::size_t kMaxClasses = 40;
  const Graph& graph = document.graph;
  std::vector<bool> is_refused(graph.size());
  for (const Refusal& refusal : refusals) is_refused[refusal.node] = true;
  const Outline outline(document, {.wants = [&](NodeId node) { return bool{is_refused[node]}; }});
  std::unordered_map<NodeId, EntryId> entries;
  for (EntryId id = outline.size(); id-- > 0;) {
    if (is_refused[outline[id].node]) entries[outline[id].node] = id;
  }
  std::vector<std::string> names;
  std::unordered_map<std::string, std::vector<EntryId>> places;
  for (const Refusal& refusal : refusals) {
    const std::optional<GlobalName> named = global_named_by(graph, refusal.global);
    if (!named && refusals.size() > 1)
      continue;  // A computed callable has no name, and the globals that it uses are listed.
    const auto [found, added] = places.try_emplace(named && !graph.is(refusal.global, Kind::global)
                                                       ? escaped(text("{}.{}", named->module, named->name))
                                                       : class_name(graph, refusal.global));
    if (added) names.push_back(found->first);
    const auto entry = entries.find(refusal.node);
    std::vector<EntryId>& at = found->second;
    if (entry != entries.end() && (at.empty() || at.back() != entry->second)) at.push_back(entry->second);
  }
  std::string lines;
  for (const std::string& name : std::span(names).first(std::min(names.size(), kMaxClasses))) {
    const std::vector<EntryId>& at = places[name];
    std::vector<std::string> paths(at.size());
    for (std::size_t i = 0; i < std::min<std::size_t>(at.size(), 3); ++i) paths[i] = outline.path(at[i]);
    lines += at.empty() ? text("  {}\n", name) : text("  {} at {}\n", name, listed(paths, 3));
  }
  return names.size() > kMaxClasses ? text("{}  and {} more\n", lines, names.size() - kMaxClasses) : lines;
}

}  // namespace

SanitizedPickle sanitize_pickle(const Document& document, const SanitizeOptions& options) {
  if (document.program) {
    // PyTorch 2.16 has no torch.jit.load. Every version has the function that it stood for.
    fail(ErrorKind::unsupported,
         text("{} is {}, which loading would have to compile.", document.name, program_noun(document)),
         text("ferry.load_into takes its weights, and ferry.open lists it and changes its devices.\n"
              "If you trust it, run it with {}.",
              document.format == Format::torchscript ? "torch.jit._serialization.load(file)"
              : document.program->is_compiled        ? "torch._inductor.aoti_load_package(file)"
                                                     : "torch.export.load(file).module()"));
  }
  check_paths(document, document.name);
  SanitizedPickle sanitized;
  sanitized.whole_tensors =
      options.whole_tensors ? find_whole_tensors(document) : std::vector(document.storages.size(), kNoNode);
  SanitizingWriter writer(document, options, sanitized.whole_tensors);
  sanitized.pickle = writer.write(document.root);
  for (const Refusal& refusal : writer.refusals()) sanitized.placeholders.push_back(refusal.global);
  sanitized.large_bytes = writer.take_large_bytes();
  if (options.unknown != Unknown::error || writer.refusals().empty()) return sanitized;
  fail(ErrorKind::unsafe,
       text("{} holds objects that cannot be built without running code that it names:", document.name),
       refusal_lines(document, writer.refusals()) +
           "Leave them out with drop=, keep= or root=, or get inert stand-ins with unknown=\"placeholder\".\n"
           "If you trust the file, allow the classes with torch.serialization.add_safe_globals, or pass "
           "weights_only=False.");
}

Device loading_device(const Storage& storage) { return needs_host_copy(storage) ? Device() : storage.device; }

}  // namespace ferry::detail

#include "formats/torch/zip_output.h"

#include <algorithm>
#include <utility>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "codec/pickle_reader.h"
#include "codec/zip_writer.h"
#include "formats/torch/host_copies.h"
#include "formats/torch/tensor_writer.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// Writes data.pkl, and numbers the storages in order of first use.
class FileWriter final : public TensorWriter {
 public:
  explicit FileWriter(const Document& document) : TensorWriter(document), uses_(document.storages.size()) {
    for (const NodeId node : reachable_nodes(document)) {
      if (graph().is(node, Kind::storage))
        note_use(graph().storage(node).id, graph().storage(node).dtype, false);
      if (!graph().is(node, Kind::tensor) || graph().tensor(node).storage == kNoStorage) continue;
      const Tensor& tensor = graph().tensor(node);
      const bool classic = !facts(tensor.dtype).storage_class.empty();
      note_use(tensor.storage, classic ? std::optional(tensor.dtype) : std::nullopt,
               tensor.kind == TensorKind::dense);
    }
  }

  [[nodiscard]] const std::vector<StorageId>& storages() const { return storages_; }

 private:
  struct Use {
    std::int64_t key = -1;
    std::optional<DType> dtype{};
    bool mixed = false;
    bool only_dense = true;
  };

  void note_use(StorageId id, std::optional<DType> dtype, bool dense) {
    Use& use = uses_[id];
    if (use.key < 0) {
      use = {.key = std::ssize(storages_), .dtype = dtype};
      storages_.push_back(id);
    }
    use.only_dense = use.only_dense && dense;
    use.mixed = use.mixed || use.dtype.value_or(DType::uint8) != dtype.value_or(DType::uint8) ||
                document().storages[id].blob.size() % item_size(dtype.value_or(DType::uint8)) != 0;
  }

  /// PyTorch keeps the first storage class that it sees for a key, so a storage that is viewed with several
  /// dtypes must be written as untyped.
  [[nodiscard]] bool is_untyped(const Tensor& tensor) const {
    return uses_[tensor.storage].mixed || facts(tensor.dtype).storage_class.empty();
  }

  [[nodiscard]] bool is_host_copy(StorageId id) const {
    return uses_[id].only_dense && needs_host_copy(document().storages[id]);
  }

  void emit_storage(const StorageRef& ref) override {
    const Storage& storage = document().storages[ref.id];
    op(Op::mark);
    literal("storage");
    if (ref.dtype) {
      global("torch", facts(*ref.dtype).storage_class);
    } else {
      global("torch.storage", "UntypedStorage");
    }
    decimal(uses_[ref.id].key);
    literal(is_host_copy(ref.id) ? std::string_view("cpu") : storage.device.str());
    integer(static_cast<std::int64_t>(storage.blob.size() / item_size(ref.dtype.value_or(DType::uint8))));
    op(Op::tuple);
    op(Op::binpersid);
  }

  void emit_dense(Part part, NodeId node) override {
    const Tensor& tensor = graph().tensor(node);
    if (!is_host_copy(tensor.storage)) return emit_view(part, tensor, data_requires_grad(tensor));
    if (part == Part::function) return global("torch._utils", "_rebuild_device_tensor_from_cpu_tensor");
    op(Op::mark);
    emit_view(Part::function, tensor, false);
    emit_view(Part::arguments, tensor, false);
    op(Op::reduce);
    emit_dtype(tensor.dtype);
    literal(document().storages[tensor.storage].device.str());
    boolean(data_requires_grad(tensor));
    op(Op::tuple);
  }

  void emit_view(Part part, const Tensor& tensor, bool requires_grad) {
    const bool untyped = is_untyped(tensor);
    if (part == Part::function)
      return global("torch._utils", untyped ? "_rebuild_tensor_v3" : "_rebuild_tensor_v2");
    op(Op::mark);
    emit_storage({tensor.storage, untyped ? std::nullopt : std::optional(tensor.dtype)});
    integer(tensor.offset);
    integers(tensor.shape);
    integers(tensor.strides);
    boolean(requires_grad);
    emit_hooks(tensor.parameter ? kNoNode : tensor.hooks);
    if (untyped) emit_dtype(tensor.dtype);
    emit_lazy_bits(tensor);
    op(Op::tuple);
  }

  std::vector<Use> uses_;
  std::vector<StorageId> storages_;
};

void warn_of_lost_metadata(const Document& document, OutputPlan& plan) {
  std::vector<std::string> keys;
  for (const auto& [key, value] : document.metadata) {
    if (key != "format") keys.push_back(escaped(key));
  }
  if (keys.empty()) return;
  plan.warnings.push_back(
      text("A torch file has no place for the safetensors metadata of {} ({}). Name the output "
           "*.safetensors to keep it.",
           document.name, listed(keys)));
}

/// This only warns, because PyTorch can still open the file and an error would lose the caller's checkpoint.
void warn_if_beyond_limits(const Source& pickle, OutputPlan& plan) {
  if (pickle.size() <= kMaxNodes) return;  // Each value takes at least a byte.
  try {
    Cursor cursor(pickle, pickle.name());
    measure_pickle(cursor);
  } catch (const Error&) {
    plan.warnings.emplace_back(
        "The output holds more values than tensorferry reads, so only torch.load will open it. Keep long "
        "lists of numbers as tensors.");
  }
}

}  // namespace

// No `.format_version` record is written, because it would promise the exact offsets of PyTorch's own zip
// writer.
OutputPlan plan_torch_zip(const Document& document) {
  OutputPlan plan;
  ZipWriter zip;
  const auto add = [&](std::string_view name, Blob blob, StorageId storage) {
    zip.add(std::string("archive/").append(name), std::move(blob));
    plan.blob_storages.push_back(storage);
  };
  const auto add_text = [&](std::string_view name, std::string bytes) {
    SourcePtr source = memory_source(document.name, std::move(bytes));
    add(name, {.source = source, .stored_size = source->size()}, kNoStorage);
    return source;
  };

  FileWriter writer(document);
  warn_if_beyond_limits(*add_text("data.pkl", writer.write(document.root)), plan);
  add_text("byteorder", "little");
  std::size_t key = 0;
  for (const StorageId id : writer.storages())
    add("data/" + std::to_string(key++), document.storages[id].blob, id);
  add_text("version", "3\n");
  for (const Attachment& attachment : document.attachments) add(attachment.name, attachment.blob, kNoStorage);
  plan.layout = std::move(zip).finish();
  warn_of_lost_metadata(document, plan);
  return plan;
}

}  // namespace ferry::detail

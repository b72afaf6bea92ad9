#include "formats/torch/pickle_output.h"

#include "base/text.h"
#include "codec/joblib.h"
#include "formats/torch/legacy_output.h"
#include "formats/torch/view_writer.h"
#include "graph/numpy.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

/// Writes each storage as a call with a legacy file in its argument. The storages have the extra node ids, so
/// that views and ties share one.
class PlainPickleWriter final : public ViewWriter {
 public:
  PlainPickleWriter(const Document& document, bool as_joblib)
      : ViewWriter(document, {.native_bytes = true, .protocol = 4, .extra_nodes = document.storages.size()}),
        first_storage_(static_cast<NodeId>(document.graph.size())),
        as_joblib_(as_joblib) {}

 private:
  void emit_storage(const StorageRef& storage) override { value(first_storage_ + storage.id); }

  void emit(NodeId node) override {
    if (node >= first_storage_) {
      global("torch.storage", "_load_from_bytes");
      external(node);
      op(Op::tuple1);
      op(Op::reduce);
      return created(node);
    }
    const std::optional<NumpyValue> array = as_joblib_ ? as_numpy_value(graph(), node) : std::nullopt;
    if (!array || !suits_joblib(*array)) return ViewWriter::emit(node);
    emit_joblib_array(*array);
    created(node);
  }

  /// joblib leaves other arrays to numpy, and so does this.
  [[nodiscard]] bool suits_joblib(const NumpyValue& array) const {
    const bool plain = array.array_class == kNoNode ||
                       graph().is_global(array.array_class, "numpy", "ndarray") ||
                       graph().is_global(array.array_class, "numpy", "matrix") ||
                       graph().is_global(array.array_class, "numpy.matrixlib.defmatrix", "matrix");
    return plain && !array.is_scalar && array.type.size > 0 &&
           (array.fortran || array.strides == contiguous_strides(array.shape)) &&
           bytes_source(document(), array.data)->size() == array.nbytes;
  }

  void emit_joblib_array(const NumpyValue& array) {
    global(kJoblibModule, kJoblibWrapper);
    for (const Op code : {Op::empty_tuple, Op::newobj, Op::empty_dict, Op::mark}) op(code);
    literal("subclass");
    array.array_class == kNoNode ? global("numpy", "ndarray") : value(array.array_class);
    literal("shape");
    integers(array.shape);
    literal("order");
    literal(array.fortran ? "F" : "C");
    literal("dtype");
    value(array.type_node);
    literal("allow_mmap");
    boolean(true);
    literal("numpy_array_alignment_bytes");
    integer(kJoblibAlignment);
    op(Op::setitems);
    op(Op::build);
    raw(array.data);
  }

  Layout layout_of(NodeId node) override {
    if (node < first_storage_) return ViewWriter::layout_of(node);
    const StorageId id = node - first_storage_;
    OutputPlan file;
    file.layout = plan_legacy_storage(document().storages[id].blob, common_dtype(id), tag_of(id), key_of(id));
    file.blob_storages = {id};
    return embed(std::move(file));
  }

  NodeId first_storage_;
  bool as_joblib_;
};

}  // namespace

OutputPlan plan_plain_pickle(const Document& document, bool as_joblib) {
  PlainPickleWriter writer(document, as_joblib);
  OutputPlan plan;
  plan.layout = writer.plan(document.root);
  plan.pickle = writer.counts();
  plan.blob_storages = writer.embedded_storages();
  plan.read_in_part = writer.read_in_part();
  warn_of_lost_metadata(document, plan);
  std::vector<std::string> records;
  records.reserve(document.attachments.size());
  for (const Attachment& attachment : document.attachments) records.push_back(escaped(attachment.name));
  if (!records.empty())
    plan.warnings.push_back(
        text("A pickle has no place for the zip records {} of {}.", listed(records), document.name));
  return plan;
}

}  // namespace ferry::detail

#include "formats/torch/zip_output.h"

#include <algorithm>
#include <utility>

#include "base/dtype_table.h"
#include "codec/zip_writer.h"
#include "formats/torch/view_writer.h"
#include "io/sources/layout_source.h"
#include "io/transfer/reflink.h"

namespace ferry::detail {
namespace {

/// Writes data.pkl, in which a storage is a persistent id.
class DataPickleWriter final : public ViewWriter {
 public:
  using ViewWriter::ViewWriter;

  /// Returns true if the pickle names its storages in the order of their keys, each with its whole size.
  /// PyTorch relies on that when it calculates the offsets of their records.
  [[nodiscard]] bool is_in_record_order() const { return in_record_order_; }

 private:
  void emit_storage(const StorageRef& ref) override {
    const Storage& storage = document().storages[ref.id];
    const std::size_t width = item_size(ref.dtype.value_or(DType::uint8));
    in_record_order_ = in_record_order_ && key_of(ref.id) <= next_key_ && storage.blob.size() % width == 0;
    next_key_ = std::max(next_key_, key_of(ref.id) + 1);
    op(Op::mark);
    literal("storage");
    if (ref.dtype) {
      global("torch", facts(*ref.dtype).storage_class);
    } else {
      global("torch.storage", "UntypedStorage");
    }
    decimal(key_of(ref.id));
    literal(tag_of(ref.id));
    integer(static_cast<std::int64_t>(storage.blob.size() / width));
    op(Op::tuple);
    op(Op::binpersid);
  }

  std::int64_t next_key_ = 0;
  bool in_record_order_ = true;
};

}  // namespace

OutputPlan plan_torch_zip(const Document& document, Reflinks reflinks) {
  OutputPlan plan;
  ZipWriter zip(document.zip_style.alignment, document.zip_style.checksums);
  const auto add = [&](std::string_view name, Blob blob, StorageId storage) {
    const std::uint64_t alignment = document.zip_style.alignment;
    std::optional<std::uint64_t> start =
        reflinks == Reflinks::yes ? block_offset_for_cloning(blob) : std::nullopt;
    if (start && (*start % alignment != 0 || kSinkAlignment % alignment != 0)) start.reset();
    zip.add(std::string("archive/").append(name), std::move(blob), start);
    plan.blob_storages.push_back(storage);
  };
  const auto add_text = [&](std::string_view name, std::string bytes) {
    add(name, whole_blob(memory_source(document.name, std::move(bytes))), kNoStorage);
  };

  DataPickleWriter writer(document);
  const SourcePtr pickle = layout_source(document.name, writer.plan(document.root));
  constexpr std::size_t kOwnRecords = 5;
  zip.reserve(kOwnRecords + writer.storages().size() + document.attachments.size());
  add("data.pkl", whole_blob(pickle), kNoStorage);
  plan.pickle = writer.counts();
  if (plan.pickle.has_wide_bytes) {
    plan.warnings.emplace_back(
        "The output holds an array or bytes value that is too large for pickle protocol 2, so torch.load "
        "needs weights_only=False. Keep it as a tensor to avoid that.");
  }
  // The write cannot verify what goes into the pickle.
  plan.read_in_part = writer.read_in_part();
  std::ranges::remove_copy(writer.embedded_storages(), std::back_inserter(plan.read_in_part), kNoStorage);
  // This record promises that the storages' offsets can be calculated.
  if (writer.is_in_record_order() && reflinks == Reflinks::no) add_text(".format_version", "1");
  add_text(".storage_alignment", std::to_string(document.zip_style.alignment));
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

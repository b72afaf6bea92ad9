#include "ops/verify.h"

#include <algorithm>

#include "base/fail.h"
#include "base/json_writer.h"
#include "formats/nested/archive.h"
#include "graph/outline.h"
#include "graph/rank_parts.h"
#include "graph/values.h"
#include "io/sources/rereading.h"

namespace ferry::detail {
namespace {

/// Returns the name of the file that holds a storage: one of the document's shards, or the document itself.
std::string file_holding(const Document& document, StorageId storage) {
  const SourcePtr source = storage == kNoStorage ? nullptr : document.storages[storage].blob.source;
  return document.is_sharded() && source ? source->name() : document.name;
}

bool has_checksum(const Blob& blob) { return blob.crc || (blob.source && blob.source->verifies()); }

}  // namespace

VerifyReport verify_document(const Document& document, const Progress& progress,
                             const BlobObserver& observe) {
  // Building the outline checks the limits, so a file that passes is within them for every operation.
  const Outline outline(document, {});
  VerifyReport report{.has_checksums = document.has_checksums,
                      .nbytes = 0,
                      .damage = {},
                      .unexamined = unexamined_parts(document),
                      .partial = partial_tensors(document)};
  std::vector<Blob> blobs;
  for (const Storage& storage : document.storages) {
    blobs.push_back(storage.blob);
    report.nbytes += storage.blob.stored_size;
    if (document.has_checksums || storage.blob.crc) report.checked_nbytes += storage.blob.stored_size;
  }
  std::vector<Attachment> records = document.attachments;
  for (const NestedFile& file : document.nested) {
    if (file.opened) std::ranges::copy(file.opened->attachments, std::back_inserter(records));
  }
  if (const Archive* archive = document.origin.archive.get()) {
    for (const Archive::Member& member : archive->members) {
      if (!member.is_checkpoint && member.blob.crc) records.push_back({member.path, member.blob});
    }
  }
  for (const Attachment& record : records) blobs.push_back(record.blob);

  std::vector<StorageId> damaged;
  for (const BlobDamage& damage : read_blobs(blobs, {}, {.progress = progress, .observe = observe})) {
    if (damage.blob < document.storages.size()) {
      damaged.push_back(static_cast<StorageId>(damage.blob));
      const std::string file = file_holding(document, damaged.back());
      report.damage.push_back(
          {{}, file == document.name ? damage.cause : text("in {}, {}", file, damage.cause)});
    } else {
      const std::string& name = records[damage.blob - document.storages.size()].name;
      report.damage.push_back({{}, text("in the record {}, {}", escaped(name), damage.cause)});
    }
  }
  for (const std::string& cause : document.origin.damage) report.damage.push_back({{}, cause});
  if (damaged.empty()) return report;
  std::vector<std::vector<std::string>> paths = paths_using(outline, damaged);
  for (std::size_t i = 0; i < damaged.size(); ++i) report.damage[i].paths = std::move(paths[i]);
  return report;
}

void read_storages(const Document& document, std::span<const StorageId> storages, std::span<const Blob> blobs,
                   std::span<std::byte* const> destinations, const ReadOptions& options) {
  for (const BlobDamage& damage : read_blobs(blobs, destinations, options)) {
    fail_damaged_storage(document, storages[damage.blob], damage.cause);
  }
}

void require_intact(const Document& document, std::span<const StorageId> storages, const Progress& progress) {
  std::vector<StorageId> checked(storages.begin(), storages.end());
  std::erase_if(checked, [&](StorageId id) { return !has_checksum(document.storages[id].blob); });
  for (const StorageId id : checked) expect_rereading(document.storages[id].blob);
  read_storages(document, checked, blobs_of(document, checked), {}, {.progress = progress});
}

void fail_damaged_storage(const Document& document, StorageId storage, std::string_view cause) {
  const std::vector<std::string> paths = paths_using(Outline(document, {}), {&storage, 1}).front();
  fail(ErrorKind::damaged,
       text("{} is damaged: the data of {} is wrong: {}.", file_holding(document, storage),
            paths.empty() ? "a record" : listed(paths), cause),
       text("Copy or download it again, or restore it from a backup. To rescue the rest, drop what `ferry "
            "verify` "
            "or verify() lists{}.",
            document.program ? ", and take the state dict" : ""));
}

}  // namespace ferry::detail

std::string ferry::to_json(const VerifyReport& report, std::string_view name) {
  detail::JsonWriter json;
  json.begin_object().field("name", name).key("damage").begin_array();
  for (const VerifyReport::Damage& damage : report.damage)
    json.begin_object().strings("paths", damage.paths).field("cause", damage.cause).end_object();
  json.end_array().key("has_checksums").boolean(report.has_checksums);
  json.field("nbytes", report.nbytes).field("checked_nbytes", report.checked_nbytes);
  return json.strings("unexamined", report.unexamined)
      .strings("partial", report.partial)
      .end_object()
      .finish();
}

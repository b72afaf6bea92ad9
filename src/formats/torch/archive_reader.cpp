#include "formats/torch/archive_reader.h"

#include <unordered_map>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/limits.h"
#include "formats/torch/byte_order.h"
#include "formats/torch/embedded_storages.h"
#include "formats/torch/lift_tensors.h"
#include "formats/torch/persistent_ids.h"
#include "graph/outline.h"
#include "io/sources/spool.h"
#include "io/transfer/read_blobs.h"

namespace ferry::detail {

bool is_macos_metadata(std::string_view name) {
  return name.starts_with("__MACOSX/") || name.ends_with(".DS_Store");
}

ArchiveReader::ArchiveReader(const ZipReader& zip, std::string_view folder, Document& document)
    : zip_(zip),
      document_(document),
      records_(zip.entries().size()),
      storages_(zip.entries().size(), kNoStorage) {
  if (document.storages.empty()) document.storages.reserve(zip.entries().size());
  for (const ZipEntry& entry : zip.entries()) {
    if (is_macos_metadata(entry.name) || !entry.name.starts_with(folder)) continue;
    if (!records_.try_emplace(entry.name.substr(folder.size()), &entry).second)
      fail_damaged(document.name, text("it has two records named {}", escaped(entry.name)));
  }
  const ZipEntry* record = find("byteorder");
  const std::string order = record != nullptr ? zip.read(*record, kLongestRecordName) : "little";
  if (order != "little" && order != "big")
    fail_damaged(document.name, "its byte order is neither little nor big");
  big_endian_ = order == "big";
}

const ZipEntry* ArchiveReader::find(std::string_view name) const {
  const ZipEntry* const* found = records_.find(name);
  return found == nullptr ? nullptr : *found;
}

PickleLimits limits_of(const ZipEntry& record) {
  return PickleLimits::if_compressed_to(record.stored_size < record.size ? record.stored_size : 0);
}

/// Refuses a compressed pickle that is beyond a limit before it takes any room.
void ArchiveReader::check_inflation(const ZipEntry& record) const {
  if (record.stored_size == record.size) return;
  const PickleLimits limits = limits_of(record);
  limits.check_held_bytes(record.size, document_.name);
  if (record.size <= limits.opcodes) return;
  const Blob blob = zip_.blob(record);
  Cursor cursor(*blob.source, document_.name);
  scan_pickle(cursor, limits);
}

std::string ArchiveReader::pickle_in(const ZipEntry& record) const {
  check_inflation(record);
  return zip_.read(record, kMaxPickleBytes);
}

SourcePtr ArchiveReader::open_pickle(const ZipEntry& record) const {
  constexpr std::uint64_t kLargestHeldPickle = 4U << 20U;
  Blob blob = zip_.blob(record);
  const bool is_local = blob.source->access() == Source::Access::random;
  if (record.size <= (is_local ? kLargestHeldPickle : kLargePickle))
    return memory_source(document_.name, pickle_in(record));
  check_inflation(record);
  locate({&blob, 1});
  SourcePtr pickle = slice_source(blob.source, blob.offset, blob.stored_size);
  if (!is_local) pickle = spool(*pickle);
  blob = {.source = pickle, .stored_size = pickle->size(), .crc = blob.crc};
  if (!blob.crc) return pickle;
  for (const BlobDamage& damage : read_blobs({&blob, 1}, {}))
    fail_damaged(document_.name, text("its record {} is unreadable: {}", escaped(record.name), damage.cause));
  return pickle;
}

void ArchiveReader::attach_storages(NodeId first, std::string_view data) {
  const Declarations declared = resolve_persistent_ids(document_, first);
  if (!declared.views.empty()) fail_damaged(document_.name, "it describes a storage as only legacy files do");
  const bool lacks_byte_order = find("byteorder") == nullptr;
  std::unordered_map<StorageId, StorageId> earlier;
  for (const DeclaredStorage& storage : declared.storages) {
    const std::string name = std::string(data).append("/").append(storage.key);
    const ZipEntry* record = find(name);
    if (record == nullptr || record->size < storage.nbytes) {
      // Reading continues, so that the error can name the tensor.
      document_.storages[storage.id].blob.stored_size = storage.nbytes;
      missing_.emplace_back(storage.id, record == nullptr ? text("no record {}", name)
                                                          : text("{} has {} of {}", name, record->size,
                                                                 counted(storage.nbytes, "byte")));
    } else if (StorageId& known = storages_[index_of(*record)]; known != kNoStorage) {
      earlier.emplace(storage.id, known);
    } else {
      known = storage.id;
      document_.storages[storage.id].blob = zip_.blob(*record);
      document_.storages[storage.id].lacks_byte_order = lacks_byte_order;
    }
  }
  Graph& graph = document_.graph;
  for (NodeId node = first; !earlier.empty() && node < graph.size(); ++node) {
    if (!graph.is(node, Kind::storage)) continue;
    if (const auto same = earlier.find(graph.storage(node).id); same != earlier.end())
      graph.storage(node).id = same->second;
  }
  if (big_endian_) swap_bytes(first);
  lift_embedded_storages(document_, first, nullptr);
  lift_tensors(document_, first);
}

void ArchiveReader::swap_bytes(NodeId first) {
  const Graph& graph = document_.graph;
  for (NodeId node = first; node < graph.size(); ++node) {
    if (graph.is(node, Kind::storage) && graph.storage(node).dtype) {
      read_as_big_endian(document_, graph.storage(node).id, *graph.storage(node).dtype);
    }
    // An untyped storage's element size is known only from the dtype argument of _rebuild_tensor_v3.
    if (!graph.is(node, Kind::tuple) || graph.items(node).size() < 7) continue;
    const std::span<const NodeId> args = graph.items(node);
    if (!graph.is(args[0], Kind::storage) || !graph.is(args[6], Kind::global)) continue;
    if (const auto dtype = find_dtype(&DTypeFacts::name, graph.global_name(args[6]))) {
      read_as_big_endian(document_, graph.storage(args[0]).id, *dtype);
    }
  }
}

void ArchiveReader::require_complete() const {
  if (missing_.empty()) return;
  std::vector<std::string> names;
  std::vector<StorageId> storages;
  for (const auto& [id, name] : missing_) {
    storages.push_back(id);
    names.push_back(escaped(name));
  }
  std::vector<std::string> paths;
  for (const auto& users : paths_using(Outline(document_, {}), storages))
    paths.insert(paths.end(), users.begin(), users.end());
  fail_damaged(document_.name, text("the data of {} is missing ({})",
                                    paths.empty() ? "a storage" : listed(paths), listed(names, 3)));
}

}  // namespace ferry::detail

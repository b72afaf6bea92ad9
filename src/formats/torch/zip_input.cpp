#include "formats/torch/zip_input.h"

#include <algorithm>
#include <array>

#include "base/dtype_table.h"
#include "base/fail.h"
#include "base/flat_map.h"
#include "base/limits.h"
#include "codec/pickle_reader.h"
#include "codec/zip_reader.h"
#include "formats/torch/embedded_storages.h"
#include "formats/torch/lift_tensors.h"
#include "formats/torch/persistent_ids.h"
#include "graph/outline.h"
#include "graph/values.h"
#include "io/filters.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kPickle = "data.pkl";
constexpr std::size_t kLongestRecordName = 4096;

/// These records describe the input's layout, so they are not copied to an output. The writer makes its own.
constexpr auto kLayoutRecords =
    std::to_array<std::string_view>({kPickle, "byteorder", "version", ".data/version", ".format_version",
                                     ".storage_alignment", ".data/serialization_id"});

bool is_macos_metadata(std::string_view name) {
  return name.starts_with("__MACOSX/") || name.ends_with(".DS_Store");
}

bool has_file_name(std::string_view path, std::string_view name) {
  return path.substr(path.rfind('/') + 1) == name;
}

[[noreturn]] void fail_other_zip(const ZipReader& zip, const std::string& file) {
  std::vector<std::string> names;
  bool has_storages = false;
  for (const ZipEntry& entry : zip.entries()) {
    if (has_file_name(entry.name, "model.json")) {
      fail(ErrorKind::format,
           text("{} is a TorchScript archive in the obsolete layout of PyTorch 1.2 and earlier.", file),
           "Open it with torch.jit.load in PyTorch 1.4, and save its state_dict() with torch.save.");
    }
    has_storages = has_storages || entry.name.ends_with("/data/0");
    if (!is_macos_metadata(entry.name)) names.push_back(escaped(entry.name));
  }
  if (has_storages) fail_damaged(file, "its record data.pkl, which describes the tensors, is missing");
  if (names.empty())
    fail(ErrorKind::format, text("{} is an empty zip file.", file), "Check the step that made it.");
  fail(ErrorKind::format, text("{} is not a checkpoint but a zip file that holds {}.", file, listed(names)),
       "Unzip it, and open the checkpoint inside.");
}

/// Returns the folder that holds data.pkl, with its trailing slash. PyTorch writes one folder, of any name,
/// but zipping the file again can add or remove levels.
std::string_view find_root_folder(const ZipReader& zip, const std::string& file) {
  std::vector<std::string_view> folders;
  for (const ZipEntry& entry : zip.entries()) {
    if (has_file_name(entry.name, kPickle) && !is_macos_metadata(entry.name)) {
      folders.push_back(entry.name.substr(0, entry.name.size() - kPickle.size()));
    }
  }
  if (folders.empty()) fail_other_zip(zip, file);
  const std::string_view root = *std::ranges::min_element(folders, {}, &std::string_view::size);
  for (const std::string_view other : folders) {
    if (other.starts_with(root)) continue;
    fail(ErrorKind::format,
         text("{} is a zip file that holds several unzipped checkpoints, such as {} and {}.", file,
              escaped(root), escaped(other)),
         "Unzip it, and zip the folder that you need on its own with `zip -0 -r`.");
  }
  return root;
}

class ArchiveReader {
 public:
  ArchiveReader(const SourcePtr& source, Document& document)
      : document_(document), zip_(source), records_(zip_.entries().size()) {
    const std::string_view folder = find_root_folder(zip_, document.name);
    if (document.storages.empty()) document.storages.reserve(zip_.entries().size());
    for (const ZipEntry& entry : zip_.entries()) {
      if (is_macos_metadata(entry.name)) continue;
      if (!entry.name.starts_with(folder)) {
        others_.emplace_back(entry.name, &entry);
        continue;
      }
      const std::string_view name = entry.name.substr(folder.size());
      if (!records_.try_emplace(name, &entry).second) {
        fail_damaged(document.name, text("it has two records named {}", escaped(entry.name)));
      }
      const bool storage = name.starts_with("data/") || name.starts_with("constants/");
      if (!storage && std::ranges::find(kLayoutRecords, name) == kLayoutRecords.end())
        others_.emplace_back(name, &entry);
    }
  }

  void read() {
    document_.format = find("constants.pkl") != nullptr ? Format::torchscript : Format::torch_zip;
    document_.has_checksums = zip_.has_checksums();
    document_.trailing_bytes = document_.file_size - zip_.end();
    read_attachments();
    big_endian_ = is_big_endian();
    document_.root = read_objects("data");
    if (document_.format == Format::torchscript) document_.constants = read_objects("constants");
    if (!missing_.empty()) fail_missing();
  }

 private:
  const ZipEntry* find(std::string_view name) const {
    const ZipEntry* const* found = records_.find(name);
    return found == nullptr ? nullptr : *found;
  }

  /// Keeps the other records as attachments. They are TorchScript's code, and files that someone added to the
  /// archive.
  void read_attachments() {
    for (const auto& [name, entry] : others_) {
      // This could be a record that matters, such as byteorder, whose name is damaged in the directory.
      if (document_.format == Format::torch_zip) zip_.confirm_name(*entry);
      if (name.size() > kLongestRecordName)
        fail_limit(document_.name, "one of its records has an overlong name");
      document_.attachments.push_back({std::string(name), zip_.blob(*entry)});
    }
  }

  bool is_big_endian() const {
    const ZipEntry* record = find("byteorder");
    const std::string order = record != nullptr ? zip_.read(*record, kLongestRecordName) : "little";
    if (order != "little" && order != "big")
      fail_damaged(document_.name, "its byte order is neither little nor big");
    return order == "big";
  }

  /// Reads NAME.pkl, whose storages are the records under NAME/, and returns its root.
  NodeId read_objects(const std::string& name) {
    Graph& graph = document_.graph;
    const auto first = static_cast<NodeId>(graph.size());
    const NodeId root = [&] {
      const ZipEntry& record = *find(name + ".pkl");
      if (record.size >= kLargePickle && record.size <= kMaxPickleBytes) measure(record);
      const SourcePtr pickle = memory_source(document_.name, zip_.read(record, kMaxPickleBytes));
      if (document_.storages.empty() && graph.size() < pickle->size())
        graph.reserve(std::min(pickle->size() / 4, kMaxNodes));
      Cursor cursor(*pickle, document_.name);
      return read_pickle(cursor, graph);
    }();
    const Declarations declared = resolve_persistent_ids(document_, first);
    if (!declared.views.empty())
      fail_damaged(document_.name, "it describes a storage as only legacy files do");
    for (const DeclaredStorage& storage : declared.storages) attach(storage, name + '/' + storage.key);
    if (big_endian_) swap_bytes(first);
    lift_embedded_storages(document_, first, nullptr);
    lift_tensors(document_, first);
    if (document_.format == Format::torchscript) unwrap_type_tags(first);
    return root;
  }

  void measure(const ZipEntry& record) const {
    Blob blob = zip_.blob(record);
    locate({&blob, 1});
    const SourcePtr pickle = slice_source(blob.source, blob.offset, blob.stored_size);
    Cursor cursor(*pickle, document_.name);
    measure_pickle(cursor);
  }

  void attach(const DeclaredStorage& storage, const std::string& name) {
    Blob& blob = document_.storages[storage.id].blob;
    const ZipEntry* record = find(name);
    if (record != nullptr && record->size >= storage.nbytes) {
      blob = zip_.blob(*record);
      return;
    }
    blob.stored_size = storage.nbytes;  // Reading continues, so that the error can name the tensor.
    missing_.emplace_back(storage.id, record == nullptr ? text("no record {}", name)
                                                        : text("{} has {} of {}", name, record->size,
                                                               counted(storage.nbytes, "byte")));
  }

  void swap_bytes(NodeId first) {
    const Graph& graph = document_.graph;
    for (NodeId node = first; node < graph.size(); ++node) {
      if (graph.is(node, Kind::storage) && graph.storage(node).dtype) {
        swap_bytes(graph.storage(node).id, *graph.storage(node).dtype);
      }
      // An untyped storage's element size is known only from the dtype argument of _rebuild_tensor_v3.
      if (!graph.is(node, Kind::tuple) || graph.items(node).size() < 7) continue;
      const std::span<const NodeId> args = graph.items(node);
      if (!graph.is(args[0], Kind::storage) || !graph.is(args[6], Kind::global)) continue;
      if (const auto dtype = find_dtype(&DTypeFacts::name, graph.global_name(args[6]))) {
        swap_bytes(graph.storage(args[0]).id, *dtype);
      }
    }
  }

  void swap_bytes(StorageId id, DType dtype) {
    Blob& blob = document_.storages[id].blob;
    const std::size_t word = facts(dtype).word_size();
    if (word == 1 || (blob.filter && blob.filter->in_unit() == word)) return;
    if (blob.filter || blob.stored_size % word != 0) {
      fail(ErrorKind::format,
           text("{} is big-endian, and views one storage with elements of different sizes.", document_.name),
           "Load it on a big-endian host, clone those tensors and save it again.");
    }
    blob.filter = byte_swap_filter(word);
  }

  /// TorchScript wraps its lists and dicts in calls that only restore their static types.
  void unwrap_type_tags(NodeId first) {
    Graph& graph = document_.graph;
    for (NodeId node = first; node < graph.size(); ++node) {
      if (!graph.is(node, Kind::object)) continue;
      const Object& call = graph.object(node);
      const std::span<const NodeId> args = graph.items(call.args);
      const bool wraps = !args.empty() && (graph.is(args[0], Kind::list) || graph.is(args[0], Kind::dict));
      if (wraps && graph.is(call.callable, Kind::global) &&
          graph.global_module(call.callable) == "torch.jit._pickle") {
        graph.replace(node, args[0]);
      }
    }
  }

  [[noreturn]] void fail_missing() const {
    std::vector<std::string> names;
    std::vector<StorageId> storages;
    for (const auto& [id, name] : missing_) {
      storages.push_back(id);
      names.push_back(escaped(name));
    }
    std::vector<std::string> paths;
    for (const auto& users : paths_using(Outline(document_), storages))
      paths.insert(paths.end(), users.begin(), users.end());
    fail_damaged(document_.name, text("the data of {} is missing ({})",
                                      paths.empty() ? "a storage" : listed(paths), listed(names, 3)));
  }

  Document& document_;
  ZipReader zip_;
  FlatMap<std::string_view, const ZipEntry*> records_;
  std::vector<std::pair<std::string_view, const ZipEntry*>> others_;
  std::vector<std::pair<StorageId, std::string>> missing_;
  bool big_endian_ = false;
};

}  // namespace

bool looks_like_zip(std::string_view head) {
  return head.starts_with("PK\x03\x04") || head.starts_with("PK\x05\x06");
}

void read_torch_zip(const SourcePtr& source, Document& document) { ArchiveReader(source, document).read(); }

}  // namespace ferry::detail

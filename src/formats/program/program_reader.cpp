#include "formats/program/program_reader.h"

#include <algorithm>
#include <array>

#include "base/fail.h"
#include "base/limits.h"
#include "formats/program/pickle_patches.h"
#include "graph/path.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

using Content = ProgramRecord::Content;

/// These would be untrue of an output: they promise the offsets of PyTorch's own writer, or identify the
/// bytes.
constexpr auto kStaleRecords =
    std::to_array<std::string_view>({".format_version", ".storage_alignment", ".data/serialization_id"});
constexpr auto kDescriptiveRecords = std::to_array<std::string_view>(
    {"byteorder", "version", ".data/version", "archive_format", "archive_version"});

constexpr std::size_t kMaxBindings = 64;

/// TorchScript wraps its lists and dicts in calls that only restore their static types.
void unwrap_type_tags(Graph& graph, NodeId first) {
  for (NodeId node = first; node < graph.size(); ++node) {
    if (!graph.is(node, Kind::object)) continue;
    const Object& call = graph.object(node);
    const std::span<const NodeId> args = graph.items(call.args);
    const bool wraps = !args.empty() && (graph.is(args[0], Kind::list) || graph.is(args[0], Kind::dict));
    if (wraps && graph.is(call.callable, Kind::global) &&
        graph.global_module(call.callable) == "torch.jit._pickle")
      graph.replace(node, args[0]);
  }
}

}  // namespace

RecordSet::RecordSet(const ZipReader& zip, std::string_view folder, Document& document)
    : zip_(zip), document_(document), archive_(zip, folder, document) {
  for (const ZipEntry& entry : zip.entries()) {
    const std::string_view name = entry.name.substr(entry.name.starts_with(folder) ? folder.size() : 0);
    if (is_macos_metadata(entry.name) || std::ranges::count(kStaleRecords, name) > 0) continue;
    if (name.size() > kLongestRecordName)
      fail_limit(document.name, "one of its records has an overlong name");
    if (!by_name_.emplace(name, records_.size()).second)
      fail_damaged(document.name, text("it has two records named {}", escaped(name)));
    records_.push_back(
        {std::string(name), zip.blob(entry),
         std::ranges::count(kDescriptiveRecords, name) > 0 ? Content::values : Content::other});
    entries_.push_back(&entry);
  }
}

ProgramRecord* RecordSet::find(std::string_view name) {
  const auto found = by_name_.find(name);
  return found == by_name_.end() ? nullptr : &records_[found->second];
}

const ZipEntry& RecordSet::entry_of(const ProgramRecord& record) const {
  return *entries_[static_cast<std::size_t>(&record - records_.data())];
}

std::string RecordSet::read(const ProgramRecord& record, std::uint64_t limit) const {
  return zip_.read(entry_of(record), limit);
}

NodeId RecordSet::read_objects(ProgramRecord& record, std::string_view data,
                               const ScriptClass::Names& device_texts) {
  PatchedPickle pickle(archive_.pickle_in(entry_of(record)), document_);
  archive_.attach_storages(pickle.first(), data);
  record.content = Content::values;
  record.patches = pickle.finish(device_texts);
  unwrap_type_tags(document_.graph, pickle.first());
  return pickle.root();
}

std::vector<ProgramRecord> RecordSet::finish(std::string_view prefix) {
  for (ProgramRecord& record : records_) {
    if (record.storage == kNoStorage) record.storage = archive_.storage_in(entry_of(record));
    if (record.storage != kNoStorage) {
      record.content = Content::values;
      continue;
    }
    zip_.confirm_name(
        entry_of(record));  // No checksum covers the directory, and the code finds records by name.
    document_.attachments.push_back({std::string(prefix) + record.name, record.blob});
  }
  archive_.require_complete();
  return std::move(records_);
}

ProgramBuilder::ProgramBuilder(const ZipReader& zip, std::string_view folder, Format format,
                               Document& document)
    : document_(document), records_(zip, folder, document), code_(document.graph.add_container(Kind::dict)) {
  document.format = format;
  document.program = std::make_shared<Program>();
  document.program->first_node = code_;
  // PyTorch needs exactly one folder, but zipping the file again can add or remove levels.
  document.program->folder = std::ranges::count(folder, '/') == 1 ? folder : "archive/";
}

std::string ProgramBuilder::read_code(const ProgramRecord& record) {
  if ((code_bytes_ += record.blob.size()) > kMaxCodeBytes)
    fail_limit(document_.name, text("its code is larger than {}", human_size(kMaxCodeBytes)));
  return records_.read(record, kMaxCodeBytes);
}

void ProgramBuilder::count_places(std::size_t count) {
  if ((places_ += count) > 2 * kMaxCodeDevices)
    fail_limit(document_.name, text("its code names more than {}", counted(kMaxCodeDevices, "device")));
}

/// A key that is taken gets a number, as in "net.py:12#2".
void ProgramBuilder::append_child(NodeId dict, std::string_view key, NodeId node) {
  std::string unique(key);
  std::size_t& uses = children_[{dict, unique}].uses;
  if (uses++ > 0) {
    while (children_[{dict, unique = text("{}#{}", key, uses)}].uses++ > 0) ++uses;
  }
  count_places(1);
  document_.graph.append(dict, std::array{document_.graph.add_string(unique), node});
}

void ProgramBuilder::add_to_code(std::string_view place, NodeId node) {
  NodeId dict = code_;
  for (std::size_t slash = place.find('/'); slash != std::string_view::npos; slash = place.find('/')) {
    NodeId& folder = children_[{dict, std::string(place.substr(0, slash))}].dict;
    if (folder == kNoNode)
      append_child(dict, place.substr(0, slash), folder = document_.graph.add_container(Kind::dict));
    dict = folder;
    place.remove_prefix(slash + 1);
  }
  append_child(dict, place, node);
}

NodeId ProgramBuilder::add_code_device(std::string_view place, const Device& device) {
  const NodeId node = add_device(document_.graph, device);
  add_to_code(place, node);
  return node;
}

void ProgramBuilder::require_device(std::string_view place, const Device& type, const std::string& what) {
  std::vector<DeviceBinding>& bindings = document_.program->bindings;
  const auto has_type = [&](const DeviceBinding& binding) { return binding.type == type; };
  const auto is_same = [&](const DeviceBinding& binding) {
    return has_type(binding) && binding.what == what;
  };
  if (bindings.size() < kMaxBindings ? std::ranges::none_of(bindings, is_same)
                                     : std::ranges::none_of(bindings, has_type))
    bindings.push_back({type, code_path(place), what});
  if (bindings.size() > 2 * kMaxBindings)
    fail_limit(document_.name, "it is compiled for too many types of device");
}

void ProgramBuilder::finish() {
  document_.sections.push_back({kCodeSection, code_});
  Program& program = *document_.program;
  program.records = records_.finish();
  Graph& graph = document_.graph;
  program.end_node = static_cast<NodeId>(graph.size());
  for (NodeId node = program.first_node; node < program.end_node; ++node) {
    if (as_device(graph, node)) graph.object(node).in_program = true;
  }
}

std::string code_path(std::string_view place) {
  std::string path = text("<{}>", kCodeSection);
  for (std::size_t start = 0; start <= place.size();) {
    const std::size_t end = std::min(place.find('/', start), place.size());
    append_segment(path += '/', Segment::name(place.substr(start, end - start)));
    start = end + 1;
  }
  return path;
}

std::string script_place(std::string_view record, std::size_t line) {
  return text("{}:{}", record.substr(record.find('/') + 1), line);
}

}  // namespace ferry::detail

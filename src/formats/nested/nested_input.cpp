#include "formats/nested/nested_input.h"

#include <algorithm>
#include <unordered_map>
#include <unordered_set>

#include "base/devices.h"
#include "base/fail.h"
#include "base/limits.h"
#include "base/little_endian.h"
#include "formats/formats.h"
#include "formats/nested/nested_output.h"
#include "formats/safetensors/input.h"
#include "formats/torch/legacy_input.h"
#include "formats/torch/pickle_input.h"
#include "formats/torch/zip_input.h"
#include "graph/numpy.h"
#include "graph/outline.h"
#include "graph/program.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::uint64_t kSniffedBytes = 64;
constexpr std::uint64_t kLongestZipHeader = 512;

/// A shorter value cannot hold a tensor or a device.
constexpr std::uint64_t kShortestFile = 16;

bool has_torch_signature(std::string_view head) { return looks_like_zip(head) || looks_like_legacy(head); }

/// Returns true if bytes that start with `head` may be a file.
bool looks_like_nested_file(std::string_view head) {
  head = head.substr(0, kSniffedBytes);
  return has_torch_signature(head) || looks_like_safetensors(head) || looks_like_pickle(head) ||
         compression_of(head) == Compression::gzip;
}

/// The signatures of safetensors and pickle are short, so those formats have to show a second sign.
bool is_candidate(const Source& bytes) {
  if (bytes.size() < kShortestFile) return false;
  const std::string head = read_string(bytes, 0, std::min(bytes.size(), kSniffedBytes));
  if (has_torch_signature(head) || compression_of(head) == Compression::gzip) return true;
  if (looks_like_safetensors(head)) return head[9] == '"';
  return looks_like_pickle(head) && read_string(bytes, bytes.size() - 1, 1) == ".";
}

std::vector<NodeId> find_candidates(const Document& document, NodeId first) {
  const Graph& graph = document.graph;
  std::unordered_set<NodeId> found;
  for (NodeId node = first; node < graph.size(); ++node) {
    if (!is_bytes(graph, node) || (!graph.is(node, Kind::file) && !looks_like_nested_file(graph.bytes(node))))
      continue;
    if (graph.is(node, Kind::file) && graph.file(node).root != kNoNode) continue;
    found.insert(node);
  }
  if (found.empty()) return {};
  // An array has to keep its size, and a key its hash, so these never change.
  std::vector<NodeId> nodes = reachable_nodes(document, Reach::own_file);
  for (const NodeId node : nodes) {
    if (const std::optional<NumpyValue> array = as_numpy_value(graph, node)) found.erase(array->data);
    const bool is_dict = graph.is(node, Kind::dict);
    if (!is_dict && !graph.is(node, Kind::set) && !graph.is(node, Kind::frozenset)) continue;
    for (std::size_t i = 0; i < graph.items(node).size(); i += is_dict ? 2 : 1)
      found.erase(graph.items(node)[i]);
  }
  std::erase_if(nodes, [&](NodeId node) {
    return !found.contains(node) || !is_candidate(*bytes_source(document, node));
  });
  return nodes;
}

/// Returns true if a node from `first` on is data on a device, or names one.
bool has_devices(const Graph& graph, NodeId first) {
  for (NodeId node = first; node < graph.size(); ++node) {
    if (graph.is(node, Kind::tensor) || graph.is(node, Kind::storage) || as_device(graph, node)) return true;
    if (graph.is(node, Kind::string) && known_device(graph.bytes(node))) return true;
  }
  return false;
}

std::uint64_t held_bytes(const Graph& graph, NodeId first) {
  std::uint64_t total = 0;
  for (NodeId node = first; node < graph.size(); ++node) {
    if (graph.kind(node) > Kind::real && graph.kind(node) <= Kind::global) total += graph.bytes(node).size();
  }
  return total;
}

/// Returns why the file cannot even be tried, or an empty string.
std::string obstacle_to_opening(const Nesting& nesting, const Source& bytes) {
  if (nesting.depth > kMaxFileDepth) return text("it is more than {} files deep", kMaxFileDepth);
  if (nesting.files >= kMaxNestedFiles)
    return text("only {} are opened", counted(kMaxNestedFiles, "such file"));
  if (nesting.held_bytes > kMaxPickleBytes)
    return text("the files before it hold more than {} outside tensors", human_size(kMaxPickleBytes));
  return compression_of(read_string(bytes, 0, kShortestFile)) == Compression::gzip ? "it is compressed" : "";
}

/// Opens the file in `node`, or notes why it stays bytes although it may hold devices.
void open_nested_file(Document& document, NodeId node) {
  Graph& graph = document.graph;
  const SourcePtr bytes = bytes_source(document, node);
  std::string obstacle = obstacle_to_opening(document.nesting, *bytes);
  if (!obstacle.empty()) return document.nesting.unopened.push_back({node, std::move(obstacle), false});
  bool is_damaged = false;
  ++document.nesting.files;
  const auto first = static_cast<NodeId>(graph.size());
  const std::size_t storages = document.storages.size();
  const std::uint64_t held = document.nesting.held_bytes;
  const std::size_t unopened = document.nesting.unopened.size();
  const std::string name = "the file in them";
  std::optional<Document> file;
  try {
    file = read_within(document, [&](Document& part) {
      read_file(slice_source(bytes, 0, bytes->size(), name), name, part);
    });
    if (file->trailing_bytes > 0) obstacle = "it goes on after its end";
    if (file->origin.archive) obstacle = "it is an archive";
    if (as_device(graph, file->root)) obstacle = "it is only a torch.device";
  } catch (const Error& error) {
    if (error.kind() == ErrorKind::io) throw;
    obstacle = error.cause().substr(0, error.cause().find_last_not_of('.') + 1);
    is_damaged = error.kind() == ErrorKind::damaged &&
                 is_written_by_pytorch(read_string(*bytes, 0, std::min(bytes->size(), kLongestZipHeader)));
  }
  document.nesting.held_bytes = held + held_bytes(graph, first);
  const bool matters = file && (file->program || !file->attachments.empty() ||
                                document.nesting.unopened.size() > unopened || has_devices(graph, first));
  if (!obstacle.empty() || !matters) {
    document.storages.resize(storages);
    document.nesting.unopened.resize(unopened);
    if (!obstacle.empty()) document.nesting.unopened.push_back({node, std::move(obstacle), is_damaged});
    return;
  }
  const bool is_bytearray = type_name(graph, node) == "bytearray";
  file->name = text("a file that {} holds as bytes", document.name);
  graph.replace(node, add_nested_file(document, bytes, std::move(*file)));
  graph.file(node).is_bytearray = is_bytearray;
}

}  // namespace

bool is_written_by_pytorch(std::string_view head) {
  constexpr std::size_t kNameLengthAt = 26;
  constexpr std::size_t kNameAt = 30;
  if (!looks_like_zip(head) || head.size() < kNameAt) return looks_like_legacy(head);
  // PyTorch aligns each record with an extra field of its own, which follows the name.
  const std::size_t name = load_le<std::uint16_t>(head.data() + kNameLengthAt);
  const std::size_t extra = load_le<std::uint16_t>(head.data() + kNameLengthAt + 2);
  return head.substr(std::min(kNameAt + name, head.size()), extra).find("FB") != std::string_view::npos;
}

void open_nested_files(Document& document, NodeId first) {
  for (const NodeId node : find_candidates(document, first)) open_nested_file(document, node);
}

NodeId add_nested_file(Document& document, SourcePtr bytes, Document file) {
  Graph& graph = document.graph;
  std::vector<NodeId> sections;
  for (const RootSection& section : file.sections)
    sections.insert(sections.end(), {graph.add_string(section.name), section.node});
  const NodeId node =
      graph.add_file({.index = static_cast<std::uint32_t>(document.nested.size()),
                      .root = file.root,
                      .sections = sections.empty() ? kNoNode : graph.add_container(Kind::dict, sections)});
  document.nested.push_back({std::move(bytes), std::make_shared<const Document>(std::move(file))});
  document.nested.back().snapshot = std::make_shared<const std::string>(snapshot_of_file(document, node));
  if (Program* program = document.nested.back().opened->program.get())
    program->structure = structure_of_file(document, node);
  return node;
}

void report_unopened_files(Document& document) {
  if (document.nesting.unopened.empty()) return;
  std::unordered_map<NodeId, UnopenedFile> files;
  for (UnopenedFile& file : std::exchange(document.nesting.unopened, {})) files[file.node] = std::move(file);
  const Outline outline(document, {.wants = [&](NodeId node) { return files.contains(node); }});
  std::vector<std::string> parts;
  for (EntryId id = 0; id < outline.size(); ++id) {
    const auto file = files.extract(outline[id].node);
    if (!file) continue;
    parts.push_back(text("the bytes at {} ({})", outline.path(id), file.mapped().reason));
    if (file.mapped().is_damaged) document.origin.damage.push_back(parts.back());
  }
  if (parts.empty()) return;
  document.warnings.push_back(
      text("{} holds bytes that look like a file but were not opened, so no device in them is listed or "
           "changed: {}.",
           document.name, listed(parts, 3)));
  document.unexamined.insert(document.unexamined.end(), parts.begin(), parts.end());
}

}  // namespace ferry::detail

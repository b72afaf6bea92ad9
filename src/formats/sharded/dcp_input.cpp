#include "formats/sharded/dcp_input.h"

#include <algorithm>
#include <map>

#include "base/fail.h"
#include "base/limits.h"
#include "base/paths.h"
#include "codec/pickle_builtins.h"
#include "formats/formats.h"
#include "formats/safetensors/input.h"
#include "formats/sharded/dcp_metadata.h"
#include "formats/sharded/dcp_ranks.h"
#include "formats/sharded/shard_files.h"
#include "graph/tensor_values.h"
#include "graph/values.h"
#include "io/damage.h"
#include "io/sources/assembly.h"

namespace ferry::detail {
namespace {

SourcePtr chunk_source(const ShardFiles& files, const DcpItem& item, const DcpItem::Chunk& chunk) {
  const SourcePtr& file = files.at(chunk.file);
  if (!lies_within(*file, chunk.start, chunk.length))
    fail_truncated(file->name(), text("it ends before its part of {}", escaped(item.key)));
  return slice_source(file, chunk.start, chunk.length);
}

/// With SerializationFormat.SAFETENSORS all tensors of a shard share one safetensors file, which runs from
/// their recorded start to the shard's end.
class SafetensorsTails {
 public:
  /// Returns that file and the item's node in it, or null if the chunk is a torch file.
  std::pair<const Document*, NodeId> find(const ShardFiles& files, const DcpItem& item,
                                          const DcpItem::Chunk& chunk) {
    const SourcePtr& file = files.at(chunk.file);
    const auto [known, is_new] = tails_.try_emplace(chunk.file);
    constexpr std::uint64_t kSignature = 16;
    if (is_new && lies_within(*file, chunk.start, kSignature) &&
        looks_like_safetensors(read_string(*file, chunk.start, kSignature))) {
      Tail& tail =
          known->second.emplace(open_document(slice_source(file, chunk.start, file->size() - chunk.start)));
      const std::span<const NodeId> pairs = tail.document.graph.items(tail.document.root);
      for (std::size_t i = 0; i < pairs.size(); i += 2)
        tail.nodes.emplace(tail.document.graph.bytes(pairs[i]), pairs[i + 1]);
    }
    if (!known->second) return {nullptr, kNoNode};
    const auto node = known->second->nodes.find(item.key);
    return {&known->second->document, node == known->second->nodes.end() ? kNoNode : node->second};
  }

 private:
  struct Tail {
    explicit Tail(Document opened) : document(std::move(opened)) {}

    Document document;
    std::map<std::string_view, NodeId> nodes;
  };

  std::map<std::string, std::optional<Tail>> tails_;
};

NodeId assemble(const ShardFiles& files, SafetensorsTails& tails, const DcpItem& item, Document& document) {
  std::vector<ArrayBox> boxes;
  bool in_part = false;
  for (const DcpItem::Chunk& chunk : item.chunks) {
    const auto [tail, node_in_tail] = tails.find(files, item, chunk);
    std::optional<Document> own;
    const Document& part =
        tail != nullptr ? *tail : own.emplace(open_document(chunk_source(files, item, chunk)));
    const NodeId node = tail != nullptr ? node_in_tail : part.root;
    const Tensor* tensor = part.graph.is(node, Kind::tensor) ? &part.graph.tensor(node) : nullptr;
    if (tensor == nullptr || tensor->kind != TensorKind::dense || tensor->dtype != item.dtype ||
        !std::ranges::equal(tensor->shape, chunk.sizes) || !has_plain_values(*tensor)) {
      fail_damaged(part.name,
                   text("its part of {} is not the {} tensor of shape {} that the metadata describes",
                        escaped(item.key), to_string(*item.dtype), shape_text(chunk.sizes)));
    }
    TensorValues values = row_major_values(part, *tensor);
    in_part = in_part || values.in_part;
    boxes.push_back(
        {chunk.offsets, chunk.sizes, std::move(values.blob), part.storages[tensor->storage].blob});
    document.has_checksums = document.has_checksums && part.has_checksums;
  }
  return add_assembled_tensor(document, item.key, *item.dtype, item.shape, std::move(boxes), in_part);
}

/// Rebuilds the nested state dict from its flat keys. A string step in a path is a dict key, and an integer
/// step is a list index.
class Unflattener {
 public:
  explicit Unflattener(Document& document)
      : graph_(document.graph), file_(document.name), root_(graph_.add_container(Kind::dict)) {}

  [[nodiscard]] NodeId root() const { return root_; }

  void add(const DcpItem& item, NodeId value) {
    NodeId parent = root_;
    for (std::size_t i = 0; i < item.path.size(); ++i) {
      const bool last = i + 1 == item.path.size();
      const auto [place, is_new] = places_.try_emplace({parent, item.path[i]}, Place{value, last});
      if (graph_.kind(parent) != parent_kind(item.path[i]) || (!is_new && (last || place->second.is_value))) {
        fail_damaged(file_, text("it puts {} where something else is", escaped(item.key)));
      }
      if (is_new && !last) place->second.node = graph_.add_container(parent_kind(item.path[i + 1]));
      if (is_new) put(parent, item.path[i], place->second.node);
      parent = place->second.node;
    }
  }

 private:
  struct Place {
    NodeId node;
    bool is_value;
  };

  static Kind parent_kind(const DcpItem::Step& step) {
    return std::holds_alternative<std::string>(step) ? Kind::dict : Kind::list;
  }

  void put(NodeId parent, const DcpItem::Step& step, NodeId value) {
    if (const auto* key = std::get_if<std::string>(&step))
      return graph_.append(parent, std::vector{graph_.add_string(*key), value});
    const auto position = static_cast<std::size_t>(std::get<std::int64_t>(step));
    const std::size_t missing = position + 1 - std::min(position + 1, graph_.items(parent).size());
    if ((padding_ += missing) > kMaxNodes)
      fail_limit(file_, text("its lists have more than {}", counted(kMaxNodes, "item")));
    graph_.append(parent, std::vector(missing, Graph::kNone));
    graph_.items(parent)[position] = value;
  }

  Graph& graph_;
  std::string file_;
  NodeId root_;
  std::map<std::pair<NodeId, DcpItem::Step>, Place> places_;
  std::uint64_t padding_ = 0;
};

/// Lightning loads a sharded checkpoint by updating it with the dict in that file.
void add_lightning_metadata(const SourcePtr& file, Document& document) {
  Graph& graph = document.graph;
  const NodeId extra = graph.mapping(read_part(file, document));
  if (extra == kNoNode)
    return document.unexamined.push_back(text("{} (not a dict of values)", kLightningMetadata));
  graph.append(document.root, graph.items(extra));
  merge_repeated_keys(graph, document.root);
}

}  // namespace

NodeId add_assembled_tensor(Document& document, std::string_view key, DType dtype,
                            const std::vector<std::int64_t>& shape, std::vector<ArrayBox> boxes,
                            bool in_part) {
  if (!tiles(shape, boxes)) {
    fail(ErrorKind::damaged,
         text("{} is incomplete: the parts of {} do not make up its shape {}.", document.name, escaped(key),
              shape_text(shape)),
         "Save it again, with every rank taking part.");
  }
  Blob blob;
  if (boxes.size() == 1 && !in_part) {
    blob = boxes.front().values;
  } else if (!boxes.empty()) {
    if (shape.empty()) boxes.front() = {{0}, {1}, boxes.front().values, boxes.front().whole};
    blob = whole_blob(assembly_source(document.name, shape.empty() ? std::vector<std::int64_t>{1} : shape,
                                      item_size(dtype), std::move(boxes)));
  }
  Graph& graph = document.graph;
  return graph.add_tensor({.dtype = dtype,
                           .shape = graph.keep(shape),
                           .strides = graph.keep(contiguous_strides(shape)),
                           .storage = document.add_storage({.blob = std::move(blob)})});
}

bool names_dcp_listing(const std::filesystem::path& path) {
  return path.filename() == ".metadata" || rank_of_metadata(path.filename().string());
}

void read_dcp(const std::filesystem::path& path, const Source& metadata, Document& document) {
  const RankMerge merge = path.filename() == ".metadata" ? RankMerge{.items = read_dcp_metadata(metadata)}
                                                         : merge_ranks(path.parent_path(), document.name);
  std::vector<std::string> names = merge.listings;
  for (const DcpItem& item : merge.items) {
    for (const DcpItem::Chunk& chunk : item.chunks) names.push_back(chunk.file);
  }
  for (const RankMerge::Replica& replica : merge.replicas) names.push_back(replica.chunk.file);
  const bool is_lightning = file_kind(path.parent_path() / kLightningMetadata) != FileKind::missing;
  if (is_lightning) names.emplace_back(kLightningMetadata);
  ShardFiles files(path);
  files.open(names);

  document.has_checksums = true;
  Unflattener unflattener(document);
  SafetensorsTails tails;
  for (const DcpItem& item : merge.items) {
    unflattener.add(item, item.dtype ? assemble(files, tails, item, document)
                                     : read_part(chunk_source(files, item, item.chunks.front()), document));
  }
  document.root = unflattener.root();
  if (is_lightning) add_lightning_metadata(files.at(std::string(kLightningMetadata)), document);
  report_replicas(
      merge,
      [&](const DcpItem& item, const DcpItem::Chunk& chunk) { return chunk_source(files, item, chunk); },
      document);
  document.format = Format::dcp;
  files.describe_in(document);
}

}  // namespace ferry::detail

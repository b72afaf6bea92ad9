#include "formats/sharded/dcp_metadata.h"

#include <algorithm>
#include <map>
#include <set>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/pickle_reader.h"
#include "formats/torch/arguments.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

class MetadataReader {
 public:
  explicit MetadataReader(const Source& source) {
    scratch_.name = source.name();
    Cursor cursor(source, source.name());
    scratch_.root = read_pickle(cursor, graph_);
  }

  std::vector<DcpItem> read() {
    const std::span<const NodeId> places = pairs(field(scratch_.root, "storage_data"));
    for (std::size_t i = 0; i < places.size(); i += 2) {
      const NodeId offset = optional_field(places[i], "offset");
      places_[{string(field(places[i], "fqn")), offset == Graph::kNone ? Sizes() : sizes(offset)}] =
          places[i + 1];
    }
    const NodeId planner = optional_field(scratch_.root, "planner_data");
    const std::span<const NodeId> paths =
        graph_.is(planner, Kind::dict) ? pairs(planner) : std::span<const NodeId>();
    for (std::size_t i = 0; i < paths.size(); i += 2) paths_[string(paths[i])] = paths[i + 1];

    std::vector<DcpItem> items;
    const std::span<const NodeId> described = pairs(field(scratch_.root, "state_dict_metadata"));
    for (std::size_t i = 0; i < described.size(); i += 2)
      items.push_back(item(string(described[i]), described[i + 1]));
    return items;
  }

 private:
  using Sizes = std::vector<std::int64_t>;

  [[noreturn]] void malformed() const {
    fail_damaged(scratch_.name, "it is not the metadata that torch.distributed.checkpoint writes");
  }

  /// One pickled value can be referred to many times, so the bytes copied from the graph are limited.
  void charge(std::size_t bytes) {
    if ((copied_ += bytes) > kMaxPickleBytes)
      fail_limit(scratch_.name,
                 text("it describes more than {} of keys and shapes", human_size(kMaxPickleBytes)));
  }

  NodeId optional_field(NodeId object, std::string_view name) const {
    if (!graph_.is(object, Kind::object)) malformed();
    const NodeId found = graph_.find(graph_.object(object).state, name);
    return found == kNoNode ? Graph::kNone : found;
  }

  NodeId field(NodeId object, std::string_view name) const {
    const NodeId found = optional_field(object, name);
    if (found == Graph::kNone) malformed();
    return found;
  }

  std::span<const NodeId> pairs(NodeId node) const {
    if (!graph_.is(node, Kind::dict)) malformed();
    return graph_.items(node);
  }

  std::span<const NodeId> sequence(NodeId node) {
    if (!graph_.is(node, Kind::tuple) && !graph_.is(node, Kind::list)) malformed();
    charge(graph_.items(node).size() * sizeof(DcpItem::Chunk));
    return graph_.items(node);
  }

  std::string string(NodeId node) {
    if (!graph_.is(node, Kind::string)) malformed();
    charge(graph_.bytes(node).size());
    return std::string(graph_.bytes(node));
  }

  /// Wraps a node as a single argument, so that the checked accessors of Arguments can read it.
  Arguments as_argument(NodeId node) {
    return {scratch_, "torch.distributed.checkpoint", graph_.add_tuple({node})};
  }

  Sizes sizes(NodeId node) {
    const Dims dims = as_argument(node).dims(0);
    charge(dims.size_bytes());
    return {dims.begin(), dims.end()};
  }

  std::vector<DcpItem::Step> path(const std::string& key) {
    const auto found = paths_.find(key);
    if (found == paths_.end()) return {key};
    std::vector<DcpItem::Step> steps;
    for (const NodeId step : sequence(found->second)) {
      graph_.is(step, Kind::integer) ? steps.emplace_back(as_argument(step).count(0))
                                     : steps.emplace_back(string(step));
    }
    if (steps.empty()) malformed();
    return steps;
  }

  DcpItem::Chunk locate(const std::string& key, Sizes offsets, Sizes chunk_sizes) {
    const auto found = places_.find({key, offsets});
    if (found == places_.end())
      fail_damaged(scratch_.name, text("a part of {} is missing from its list of shards", escaped(key)));
    const NodeId transforms = optional_field(found->second, "transform_descriptors");
    if (transforms != Graph::kNone && !sequence(transforms).empty()) {
      fail(ErrorKind::format,
           text("{} describes shards that were compressed or otherwise transformed.", scratch_.name),
           "Save it without extensions, or merge it with torch.distributed.checkpoint.format_utils.");
    }
    const auto count = [&](std::string_view name) {
      return static_cast<std::uint64_t>(as_argument(field(found->second, name)).count(0));
    };
    return {std::move(offsets), std::move(chunk_sizes), string(field(found->second, "relative_path")),
            count("offset"), count("length")};
  }

  DcpItem item(std::string key, NodeId description) {
    DcpItem item{.key = std::move(key)};
    item.path = path(item.key);
    const NodeId properties = optional_field(description, "properties");
    if (properties == Graph::kNone) {
      item.chunks.push_back(locate(item.key, {}, {}));
      return item;
    }
    // The state of the properties is a tuple that starts with the dtype. In early versions it is a dict of
    // attributes.
    const NodeId state = graph_.is(properties, Kind::object) ? graph_.object(properties).state : kNoNode;
    const bool is_tuple = graph_.is(state, Kind::tuple) && !graph_.items(state).empty();
    item.dtype = as_argument(is_tuple ? graph_.items(state).front() : field(properties, "dtype")).dtype(0);
    item.shape = sizes(field(description, "size"));
    if (!is_countable(item.shape, *item.dtype)) malformed();
    std::set<std::pair<Sizes, Sizes>> seen;
    for (const NodeId chunk : sequence(field(description, "chunks"))) {
      const auto [box, is_new] = seen.emplace(sizes(field(chunk, "offsets")), sizes(field(chunk, "sizes")));
      if (is_new && std::ranges::count(box->second, 0) == 0)
        item.chunks.push_back(locate(item.key, box->first, box->second));
    }
    return item;
  }

  Document scratch_;
  Graph& graph_ = scratch_.graph;
  std::map<std::pair<std::string, Sizes>, NodeId> places_;
  std::map<std::string, NodeId> paths_;
  std::uint64_t copied_ = 0;
};

}  // namespace

std::vector<DcpItem> read_dcp_metadata(const Source& source) { return MetadataReader(source).read(); }

}  // namespace ferry::detail

#include "formats/sharded/shard_plan.h"

#include <algorithm>
#include <map>
#include <tuple>

#include "base/fail.h"
#include "formats/program/program_output.h"
#include "graph/outline.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

void require_flat(const Document& document) {
  const Outline outline(document);
  std::vector<std::string> others;
  for (const EntryId id : outline.children(0)) {
    const Entry& entry = outline[id];
    const bool named = entry.segment.type == Segment::Type::name && is_utf8(entry.segment.text);
    const bool fits = entry.slot == Entry::Slot::value
                          ? named && entry.file == kNoNode && document.graph.is(entry.node, Kind::tensor)
                          : entry.segment.is_name("_metadata");
    if (!fits) others.push_back(text("{} ({})", outline.path(id), type_name(document.graph, entry.node)));
  }
  if (others.empty() && outline.size() > 1) return;
  fail(ErrorKind::unsupported,
       text("shards hold only a flat dict of tensors, so they cannot store {} of {}.",
            others.empty() ? "the root" : listed(others), document.name),
       "Choose the weights with --root, as in --root state_dict (in a program, edit the root), or write one "
       "torch file.");
}

struct Group {
  std::vector<NodeId> pairs;
  std::uint64_t nbytes = 0;
};

std::vector<Group> divide(const Document& document, OutputFormat format, std::uint64_t max_bytes) {
  const Graph& graph = document.graph;
  using Sizes = std::vector<std::int64_t>;
  std::map<std::tuple<StorageId, std::int64_t, Sizes, Sizes>, std::size_t> group_indices;
  std::vector<Group> groups(1);
  const std::span<const NodeId> pairs = graph.items(graph.mapping(document.root));
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const Tensor& tensor = graph.tensor(pairs[i + 1]);
    const bool whole_storage = format == OutputFormat::torch && tensor.storage != kNoStorage;
    const std::uint64_t nbytes =
        whole_storage ? document.storages[tensor.storage].blob.size() : value_bytes(document, pairs[i + 1]);
    decltype(group_indices)::key_type identity{
        tensor.storage, tensor.storage == kNoStorage ? pairs[i + 1] : 0, {}, {}};
    if (format == OutputFormat::safetensors) {
      identity = {tensor.storage, tensor.offset, Sizes(tensor.shape.begin(), tensor.shape.end()),
                  Sizes(tensor.strides.begin(), tensor.strides.end())};
    }
    const auto [found, is_new] = group_indices.try_emplace(std::move(identity));
    if (is_new) {
      if (groups.back().nbytes > 0 && groups.back().nbytes + nbytes > max_bytes) groups.emplace_back();
      found->second = groups.size() - 1;
      groups.back().nbytes += nbytes;
    }
    groups[found->second].pairs.insert(groups[found->second].pairs.end(), {pairs[i], pairs[i + 1]});
  }
  return groups;
}

}  // namespace

std::vector<ShardPlan> plan_shards(const Document& document, OutputFormat format, std::uint64_t max_bytes) {
  if (document.program) fail_program_output(document, "shards");
  static_cast<void>(plan_output(document, format));  // This makes a refusal name the whole checkpoint.
  require_flat(document);
  // One copy of the document takes each shard's dict as its root in turn.
  Document part{.name = document.name,
                .graph = document.graph.overlay(),
                .storages = document.storages,
                .attachments = document.attachments,
                .metadata = document.metadata,
                .parts = {},
                .nested = document.nested};
  Graph& graph = part.graph;
  std::vector<ShardPlan> shards;
  for (const Group& group : divide(document, format, max_bytes)) {
    part.root = graph.add_container(Kind::dict, group.pairs);
    ShardPlan& shard = shards.emplace_back(ShardPlan{plan_output(part, format), {}, group.nbytes});
    for (std::size_t i = 0; i < group.pairs.size(); i += 2) {
      const std::string key(graph.bytes(group.pairs[i]));
      if (!shard.output.keys_left_out.contains(key)) shard.keys.push_back(key);
    }
  }
  return shards;
}

}  // namespace ferry::detail

#include "formats/sharded/hf_input.h"

#include <algorithm>
#include <set>

#include "base/fail.h"
#include "formats/formats.h"
#include "formats/sharded/index_json.h"
#include "formats/sharded/shard_files.h"

namespace ferry::detail {

void read_hf_index(const std::filesystem::path& path, const Source& index, Document& document) {
  const WeightMap weights = read_weight_map(index);
  std::set<std::string> names;
  for (const auto& [key, shard] : weights) names.insert(shard);
  ShardFiles files(path);
  files.open({names.begin(), names.end()});

  Graph& graph = document.graph;
  std::vector<NodeId> pairs;
  std::set<std::string_view> taken;
  document.has_checksums = !names.empty();
  for (const std::string& name : names) {
    const NodeId root = read_part(files.at(name), document);
    const NodeId dict = graph.mapping(root);
    const std::span<const NodeId> items = dict == kNoNode ? std::span<const NodeId>() : graph.items(dict);
    for (std::size_t i = 0; i < items.size(); i += 2) {
      // A key that the index does not list is kept. A key that the index assigns to another shard is read
      // from that shard.
      if (graph.is(items[i], Kind::string)) {
        const std::string_view key = graph.bytes(items[i]);
        const auto home = weights.find(std::string(key));
        if (home != weights.end() && home->second != name) continue;
        if (!taken.insert(key).second)
          fail_damaged(document.name,
                       text("two of its shards hold {}, which it does not list", escaped(key)));
      }
      pairs.insert(pairs.end(), {items[i], items[i + 1]});
    }
  }

  std::vector<std::string> absent;
  for (const auto& [key, shard] : weights) {
    if (!taken.contains(key)) absent.push_back(text("{} from {}", escaped(key), escaped(shard)));
  }
  if (!absent.empty())
    fail_damaged(document.name, text("it lists tensors that are missing: {}", listed(absent)));
  document.root = graph.add_container(Kind::dict, pairs);
  document.format = Format::hf_index;
  files.describe_in(document);
}

}  // namespace ferry::detail

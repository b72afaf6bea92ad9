// Each rank of a HuggingFaceStorageWriter saves its slices as safetensors, with their offsets in the
// metadata.
#include <algorithm>
#include <map>
#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/paths.h"
#include "formats/formats.h"
#include "formats/sharded/dcp_input.h"
#include "formats/sharded/shard_files.h"
#include "graph/values.h"

namespace ferry::detail {
namespace {

constexpr std::string_view kShardingInfo = "DCP_SHARDING_INFO";

struct Slices {
  DType dtype;
  std::vector<std::int64_t> shape;  ///< This is the smallest shape that holds them all.
  std::map<std::vector<std::int64_t>, ArrayBox> by_offsets{};
};

std::vector<std::int64_t> saved_offsets(const nlohmann::json& info, const std::string& key,
                                        const Tensor& slice, const std::string& file) {
  const auto malformed = [&] {
    fail_damaged(file, text("its metadata does not say where its part of {} belongs", escaped(key)));
  };
  if (!info.contains(key) || !info[key].contains("saved_offsets")) malformed();
  const nlohmann::json& numbers = info[key]["saved_offsets"];
  if (!numbers.is_array() || numbers.size() != slice.shape.size()) malformed();
  std::vector<std::int64_t> offsets;
  for (const nlohmann::json& number : numbers) {
    if (!number.is_number_unsigned() || number.get<std::uint64_t>() >> 48U != 0) malformed();
    offsets.push_back(number.get<std::int64_t>());
  }
  return offsets;
}

void add_slices(const Document& shard, std::map<std::string, Slices>& tensors) {
  const auto text_of_info =
      std::ranges::find(shard.metadata, kShardingInfo, &decltype(shard.metadata)::value_type::first);
  if (shard.format != Format::safetensors || text_of_info == shard.metadata.end()) {
    fail(ErrorKind::format,
         text("{} is named like a shard of torch.distributed.checkpoint, but is not one.", shard.name),
         "Open that file on its own.");
  }
  const nlohmann::json info = nlohmann::json::parse(text_of_info->second, nullptr, false);
  const std::span<const NodeId> pairs = shard.graph.items(shard.root);
  for (std::size_t i = 0; i < pairs.size(); i += 2) {
    const std::string key(shard.graph.bytes(pairs[i]));
    const Tensor& slice = shard.graph.tensor(pairs[i + 1]);
    const Blob& blob = shard.storages[slice.storage].blob;
    const ArrayBox box{
        saved_offsets(info, key, slice, shard.name), {slice.shape.begin(), slice.shape.end()}, blob, blob};
    Slices& whole = tensors.try_emplace(key, Slices{slice.dtype, box.sizes}).first->second;
    if (whole.dtype != slice.dtype || whole.shape.size() != box.sizes.size() ||
        std::ranges::any_of(box.sizes, [](std::int64_t size) { return size >> 48 != 0; }))
      fail_damaged(shard.name, text("its part of {} does not fit the others", escaped(key)));
    for (std::size_t dim = 0; dim < box.sizes.size(); ++dim)
      whole.shape[dim] = std::max(whole.shape[dim], box.offsets[dim] + box.sizes[dim]);
    if (!is_countable(whole.shape, whole.dtype))
      fail_damaged(shard.name, text("{} is larger than any tensor", escaped(key)));
    if (blob.size() > 0) whole.by_offsets.try_emplace(box.offsets, box);
  }
}

}  // namespace

bool is_dcp_safetensors(std::string_view name) {
  return name.starts_with("shard-") && name.ends_with(".safetensors") &&
         name.find("-model-") != std::string_view::npos;
}

void read_dcp_safetensors(const std::filesystem::path& folder, Document& document) {
  std::vector<std::string> names = list_folder(folder);
  std::erase_if(names, [](const std::string& name) { return !is_dcp_safetensors(name); });
  ShardFiles files(folder / names.at(0));
  files.open(names);
  std::map<std::string, Slices> tensors;
  for (const std::string& name : names) add_slices(open_document(files.at(name)), tensors);

  std::vector<NodeId> pairs;
  for (auto& [key, whole] : tensors) {
    std::vector<ArrayBox> boxes;
    boxes.reserve(whole.by_offsets.size());
    for (auto& [offsets, box] : whole.by_offsets) boxes.push_back(std::move(box));
    pairs.push_back(document.graph.add_string(key));
    pairs.push_back(add_assembled_tensor(document, key, whole.dtype, whole.shape, std::move(boxes), false));
  }
  document.root = document.graph.add_container(Kind::dict, pairs);
  document.format = Format::dcp;
  document.unexamined.emplace_back(
      "whether the last ranks' shards are there (no file records the full shapes)");
  files.describe_in(document);
}

}  // namespace ferry::detail

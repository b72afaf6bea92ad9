#include "formats/sharded/index_json.h"

#include <nlohmann/json.hpp>

#include "base/fail.h"
#include "base/limits.h"
#include "codec/python_json.h"

namespace ferry::detail {

bool looks_like_json(std::string_view head) {
  if (head.starts_with("\xef\xbb\xbf")) head.remove_prefix(3);
  const std::size_t start = head.find_first_not_of(" \t\r\n");
  // The size that starts a safetensors file can begin with the same bytes, but it also has zero bytes.
  return start != std::string_view::npos && head[start] == '{' && head.find('\0') == std::string_view::npos;
}

WeightMap read_weight_map(const Source& index) {
  using Json = nlohmann::json;
  if (index.size() > kMaxJsonBytes)
    fail_limit(index.name(), text("it is JSON of more than {}", counted(kMaxJsonBytes, "byte")));
  WeightMap weights;
  bool in_map = false;
  bool found = false;
  std::string key;
  // The callback copies each entry and keeps nothing in the DOM. If a container were kept, the parser would
  // search it once for each object in it, which takes quadratic time.
  const auto take = [&](int depth, Json::parse_event_t event, Json& value) {
    if (static_cast<std::uint64_t>(depth) > kMaxNesting)
      fail_limit(index.name(), "its JSON is nested too deeply");
    if (event == Json::parse_event_t::key && depth == 1) found = (in_map = value == "weight_map") || found;
    if (event == Json::parse_event_t::key) key = value.get<std::string>();
    if (event == Json::parse_event_t::key) return depth == 1 || in_map;
    if (depth == 0 || !in_map) return depth == 0;
    if (depth == 1 && event != Json::parse_event_t::value) return true;
    if (depth != 2 || !value.is_string())
      fail_damaged(index.name(), "its weight_map does not map keys to file names");
    weights[key] = value.get<std::string>();
    return false;
  };
  std::string json = read_string(index, 0, index.size());
  quote_bare_floats(json);
  try {
    const Json rest = Json::parse(json, take);
  } catch (const Json::parse_error& error) {
    fail_damaged(index.name(), text("its JSON is malformed or cut short near byte {}", error.byte));
  } catch (const Json::exception&) {
    fail_damaged(index.name(), "its JSON holds a number that is out of range");
  }
  if (found) return weights;
  fail(ErrorKind::format,
       text("{} is JSON text, but not a checkpoint's index: it has no weight_map.", index.name()),
       "Open the file that holds the weights, or the *.index.json of their shards.");
}

std::string index_json(const WeightMap& weights, std::uint64_t total_size) {
  const nlohmann::json index{{"metadata", {{"total_size", total_size}}}, {"weight_map", weights}};
  return index.dump(2) + '\n';
}

}  // namespace ferry::detail

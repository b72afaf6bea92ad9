// Renders an EditReport as text and as JSON.
#include <algorithm>

#include "base/json_writer.h"
#include "base/text.h"
#include "tensorferry/edits.h"

namespace ferry {
namespace {

using detail::counted;
using detail::escaped;
using detail::human_size;
using detail::JsonWriter;
using detail::text;

constexpr std::size_t kMaxReported = 10;

/// Returns a line for each of the first few items, and one that counts the rest.
template <typename Row, typename Describe>
std::string some_lines(const std::vector<Row>& items, Describe describe) {
  std::string out;
  for (std::size_t i = 0; i < std::min(items.size(), kMaxReported); ++i)
    out += text("  {}\n", describe(items[i]));
  if (items.size() > kMaxReported) out += text("  and {}\n", counted(items.size() - kMaxReported, "other"));
  return out;
}

std::string value_lines(std::string_view verb, std::string_view noun,
                        const std::vector<EditReport::Value>& values) {
  if (values.empty()) return {};
  return text("{} {}:\n", verb, counted(values.size(), noun)) +
         some_lines(values, [](const EditReport::Value& value) {
           if (value.before.empty()) return text("{} added as {}", value.path, value.after);
           if (value.after.empty()) return text("{} removed", value.path);
           return text("{} from {} to {}", value.path, value.before, value.after);
         });
}

void write_values(JsonWriter& json, std::string_view name, const std::vector<EditReport::Value>& values) {
  json.key(name).begin_array();
  for (const EditReport::Value& value : values)
    json.begin_object()
        .field("path", value.path)
        .field("before", value.before)
        .field("after", value.after)
        .end_object();
  json.end_array();
}

}  // namespace

std::string to_text(const EditReport& report) {
  std::string out = value_lines("Set", "value", report.values);
  if (!report.removed.empty() || report.removed_tensors > 0) {
    out += text("Left out {} ({}){}\n", counted(report.removed_tensors, "tensor"),
                human_size(report.removed_nbytes), report.removed.empty() ? "." : ", by removing:");
    out += some_lines(report.removed, [](const std::string& path) { return path; });
  }
  if (report.untied_tensors > 0) out += text("Untied {}.\n", counted(report.untied_tensors, "tensor"));
  for (const EditReport::Move& move : report.moves) {
    out += text("Moved {} ({}) from {} to {}.\n", counted(move.tensors, "tensor"), human_size(move.nbytes),
                escaped(move.from.str()), escaped(move.to.str()));
  }
  if (!report.device_values.empty()) {
    out += text("Changed {}:\n", counted(report.device_values.size(), "stored torch.device value"));
    out += some_lines(report.device_values, [](const EditReport::DeviceValue& value) {
      return text("{} from {} to {}", value.path, escaped(value.from.str()), escaped(value.to.str()));
    });
  }
  out += value_lines("Changed", "device string", report.device_strings);
  for (const EditReport::Cast& cast : report.casts)
    out += text("Cast {} to {}.\n", counted(cast.tensors, "tensor"), to_string(cast.dtype));
  if (report.compacted_storages > 0) {
    out += text("Compacted {}, saving {}.\n", counted(report.compacted_storages, "storage"),
                human_size(report.compacted_nbytes));
  }
  if (report.renamed_keys > 0) out += text("Renamed {}.\n", counted(report.renamed_keys, "key"));
  if (report.root) out += text("Made {} the root.\n", escaped(*report.root));
  if (report.state_dict) out += "Took the state dict.\n";
  return out.empty() ? "No tensor or value changed.\n" : out;
}

std::string to_json(const EditReport& report) {
  JsonWriter json;
  json.begin_object();
  write_values(json, "values", report.values);
  json.strings("removed", report.removed)
      .field("removed_tensors", report.removed_tensors)
      .field("removed_nbytes", report.removed_nbytes)
      .field("untied_tensors", report.untied_tensors);
  json.key("moves").begin_array();
  for (const EditReport::Move& move : report.moves) {
    json.begin_object().field("from", move.from.str()).field("to", move.to.str());
    json.field("tensors", move.tensors).field("nbytes", move.nbytes).end_object();
  }
  json.end_array().key("device_values").begin_array();
  for (const EditReport::DeviceValue& value : report.device_values)
    json.begin_object()
        .field("path", value.path)
        .field("from", value.from.str())
        .field("to", value.to.str())
        .end_object();
  write_values(json.end_array(), "device_strings", report.device_strings);
  json.field("cast_tensors", report.cast_tensors).key("casts").begin_array();
  for (const EditReport::Cast& cast : report.casts)
    json.begin_object().field("dtype", to_string(cast.dtype)).field("tensors", cast.tensors).end_object();
  json.end_array()
      .field("compacted_storages", report.compacted_storages)
      .field("compacted_nbytes", report.compacted_nbytes)
      .field("renamed_keys", report.renamed_keys);
  report.root ? json.field("root", *report.root) : json.key("root").null();
  return json.key("state_dict")
      .boolean(report.state_dict)
      .strings("warnings", report.warnings)
      .end_object()
      .finish();
}

}  // namespace ferry

// Says what a report did not examine, in the same words for every command.
#pragma once

#include <span>
#include <string>

#include "base/json_writer.h"
#include "base/table.h"
#include "base/text.h"

namespace ferry::detail {

/// Returns a line that names the first few `parts`, or nothing if there are none.
[[nodiscard]] inline std::string unexamined_line(std::span<const std::string> parts) {
  return parts.empty() ? std::string() : wrapped(text("Not examined: {}.", listed(parts))) + '\n';
}

/// Says, without a full stop, that a file holds only one rank's shards of the tensors at `paths`.
[[nodiscard]] inline std::string rank_part_clause(std::string_view name, std::span<const std::string> paths) {
  return text("{} is one rank's part of a sharded state: it holds only that rank's shard of {}", name,
              listed(paths, 3));
}

inline void write_unexamined(JsonWriter& json, std::span<const std::string> parts) {
  json.strings("unexamined", parts);
}

}  // namespace ferry::detail

// Suggests the edits that a device report ends with, and the `ferry edit` command for each.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "inventory/stray_moves.h"
#include "tensorferry/device_report.h"

namespace ferry::detail {

/// `stray_moves` are the edits that move the report's strays to their weights, and are empty if there are no
/// such edits. `file` is the input of the suggested commands.
[[nodiscard]] std::vector<DeviceReport::Fix> suggest_fixes(const Document& document,
                                                           const DeviceReport& report,
                                                           const StrayMoves& stray_moves,
                                                           const std::optional<std::filesystem::path>& file);

}  // namespace ferry::detail

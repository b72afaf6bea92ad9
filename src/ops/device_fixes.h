// Suggests the edits that a device report ends with, and the `ferry edit` command for each.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "inventory/stray_moves.h"
#include "tensorferry/device_report.h"

namespace ferry::detail {

/// `stray_moves` put the report's strays right, unless they are empty. `file` is the commands' input.
[[nodiscard]] std::vector<DeviceReport::Fix> suggest_fixes(const DeviceReport& report,
                                                           const StrayMoves& stray_moves,
                                                           const std::optional<std::filesystem::path>& file);

}  // namespace ferry::detail

#pragma once

#include <string>

#include "tensorferry/device_report.h"
#include "tensorferry/inventory.h"

namespace ferry {

/// Returns the page that `ferry devices --html` writes, in UTF-8. It is one file that uses no network, with a
/// treemap of the bytes by device, a searchable tree, the findings and the commands that fix them.
/// `inventory` is that of the same checkpoint. Without it, the page goes no deeper than the report's
/// sections.
[[nodiscard]] std::string to_html(const DeviceReport& report, const Inventory& inventory = {});

/// Returns such a page for tensors alone, as of a selection or of live objects.
[[nodiscard]] std::string to_html(const Inventory& inventory);

}  // namespace ferry

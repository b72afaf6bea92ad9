#pragma once

#include <string>

#include "tensorferry/device_report.h"
#include "tensorferry/inventory.h"

namespace ferry {

/// Returns the page that `ferry devices --html` writes, in UTF-8. It is one file that uses no network, with a
/// treemap of the bytes by device, a searchable tree, the findings and the commands that fix them. Pass the
/// `inventory` of the same checkpoint to show single tensors. Without it, the page shows only the report's
/// sections.
[[nodiscard]] std::string to_html(const DeviceReport& report, const Inventory& inventory = {});

/// Returns a page that shows only the tensors of `inventory`. Use it where there is no DeviceReport, as for a
/// selection or a live module.
[[nodiscard]] std::string to_html(const Inventory& inventory);

}  // namespace ferry

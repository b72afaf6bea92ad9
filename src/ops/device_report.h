// Finds what is on which device in a checkpoint, and what is odd.
#pragma once

#include <filesystem>
#include <optional>
#include <vector>

#include "graph/document.h"
#include "graph/outline.h"
#include "tensorferry/device_report.h"

namespace ferry::detail {

/// `file` is the input of the commands that the report suggests.
[[nodiscard]] DeviceReport report_devices(const Document& document,
                                          const std::optional<std::filesystem::path>& file = {});

/// Returns the device that a string is the name of, or that a type such as torch.cuda.FloatTensor implies.
/// `present` is sorted, and may add devices of unknown types.
[[nodiscard]] std::optional<Device> device_named_by(const Graph& graph, NodeId node,
                                                    std::span<const Device> present);

/// Returns the devices of the document's storages, wrapper tensors and `torch.device` values, sorted.
[[nodiscard]] std::vector<Device> devices_in(const Document& document);

/// Returns the focus for an outline that lists every key or string which names a device. `others` count as
/// devices besides the document's own.
[[nodiscard]] Focus focus_on_device_names(const Document& document, std::vector<Device> others = {});

}  // namespace ferry::detail

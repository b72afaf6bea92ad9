// Plans the bytes of a file within a file. They stay exactly as they were unless an edit has changed its
// objects.
#pragma once

#include <string>

#include "formats/formats.h"

namespace ferry::detail {

/// Records everything that an edit can change in the opened file `node`.
[[nodiscard]] std::string snapshot_of_file(const Document& document, NodeId node);
/// Returns the same without the devices.
[[nodiscard]] std::string structure_of_file(const Document& document, NodeId node);

/// Plans the file that `opened` describes, in its own format, with the objects of `outer` from `root` on.
[[nodiscard]] OutputPlan plan_file(const Document& outer, const Document& opened, NodeId root);

/// Plans the present value of a bytes node of any kind.
[[nodiscard]] OutputPlan plan_bytes(const Document& document, NodeId node);

}  // namespace ferry::detail

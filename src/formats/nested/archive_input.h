// Reads the checkpoints inside compressed files, tar archives such as NeMo's, and stable-baselines3's zip
// files.
#pragma once

#include "graph/document.h"

namespace ferry::detail {

void read_compressed(const SourcePtr& source, Document& document);

/// An archive of one checkpoint opens as that checkpoint, and one of several as a collection.
void read_tar(const SourcePtr& source, Document& document);

/// Reads a zip file that is not a checkpoint itself, or throws an error that names its format. Returns false
/// if it is of no kind that is known here.
[[nodiscard]] bool read_other_zip(const SourcePtr& source, Document& document);

}  // namespace ferry::detail

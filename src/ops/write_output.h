// Streams a planned output file, and verifies the input on the way.
#pragma once

#include "formats/formats.h"
#include "io/sink.h"

namespace ferry::detail {

/// Damage in the input is ErrorKind::damaged and names the tensors. The caller commits the sink.
void write_output(const Document& document, const OutputPlan& plan, Sink& sink,
                  const Progress& progress = {});

}  // namespace ferry::detail

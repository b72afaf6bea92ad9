// Writes a planned output, verifying the input on the way.
#pragma once

#include "formats/formats.h"
#include "io/sink.h"

namespace ferry::detail {

/// Writes, and leaves the commit to the caller.
void stream_output(const Document& document, const OutputPlan& plan, Sink& sink,
                   const Progress& progress = {});

/// Writes and commits. Damage in the input is ErrorKind::damaged and names the tensors.
void write_output(const Document& document, const OutputPlan& plan, Sink& sink,
                  const Progress& progress = {});

}  // namespace ferry::detail

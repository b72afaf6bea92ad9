// Writes a planned output, verifying the input on the way.
#pragma once

#include "formats/formats.h"
#include "io/sink.h"

namespace ferry::detail {

/// Throws if `path` is one of the files of a sharded document, which one whole file cannot stand in for.
void refuse_own_part(const Document& document, const std::filesystem::path& path);

/// Writes, and leaves the commit to the caller.
void stream_output(const Document& document, const OutputPlan& plan, Sink& sink,
                   const Progress& progress = {});

/// Writes and commits. Damage in the input is ErrorKind::damaged and names the tensors.
void write_output(const Document& document, const OutputPlan& plan, Sink& sink,
                  const Progress& progress = {});

}  // namespace ferry::detail

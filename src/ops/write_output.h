// Streams a planned output file, and verifies the input on the way.
#pragma once

#include "formats/formats.h"
#include "io/sink.h"

namespace ferry::detail {

/// Damage in the input is ErrorKind::damaged and names the tensors. The caller commits the sink.
/// Returns the number of bytes that reflinks share with the input.
std::uint64_t write_output(const Document& document, const OutputPlan& plan, Sink& sink,
                           const Progress& progress = {}, Reflinks reflinks = Reflinks::no);

}  // namespace ferry::detail

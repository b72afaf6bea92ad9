// Writes a program as the records that it was read from, with its devices patched.
#pragma once

#include <functional>
#include <string>

#include "formats/formats.h"
#include "graph/program.h"

namespace ferry::detail {

/// Throws ErrorKind::unsupported if an edit has broken the program, or `format` is not the torch format.
[[nodiscard]] OutputPlan plan_program(const Document& document, OutputFormat format);

/// Throws the error for an output that could hold a program's weights, but not the program. `output` names
/// it.
[[noreturn]] void fail_program_output(const Document& document, std::string_view output);

/// Checks a record against its checksum, and reads it to `out` unless that is null.
void read_record(const Document& document, const ProgramRecord& record, char* out);

/// Returns a record with all its patches applied. `device` gives the device of each patch that has one.
[[nodiscard]] std::string patched_bytes(const Document& document, const ProgramRecord& record,
                                        const std::function<Device(const Patch&)>& device);

}  // namespace ferry::detail

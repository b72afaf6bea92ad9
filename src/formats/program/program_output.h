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

/// Returns the whole of a record, after checking it against its checksum.
[[nodiscard]] std::string record_bytes(const Document& document, const ProgramRecord& record);

/// Returns a record with all its patches applied. `device` gives the device of each patch that has one.
[[nodiscard]] std::string patched_bytes(const Document& document, const ProgramRecord& record,
                                        const std::function<Device(const Patch&)>& device);

}  // namespace ferry::detail

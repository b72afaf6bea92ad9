// Decides which edits a program survives. The others are made in memory, where loading needs them, and saving
// the program is then refused.
#pragma once

#include <optional>

#include "graph/program.h"
#include "tensorferry/edits.h"

namespace ferry::detail {

/// Returns the error for a move that takes a part of the program away from the type of device that it needs.
[[nodiscard]] std::optional<Error> binding_broken_by(const Document& document, const Device& from,
                                                     const Device& to);

/// Marks the program as broken if the edits, which have just been made, break it. Otherwise it warns of what
/// they leave at odds.
void judge_program_edits(Document& document, const Edits& edits, EditReport& report);

}  // namespace ferry::detail

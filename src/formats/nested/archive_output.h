// Writes an archive again, with the checkpoints as they are now and every other file as it was.
#pragma once

#include <filesystem>

#include "formats/formats.h"

namespace ferry::detail {

/// Returns true if the document was read from an archive, and its edits have left each value in a member.
[[nodiscard]] bool fits_its_archive(const Document& document);

/// Returns true if `path` ends as the document's kind of archive does.
[[nodiscard]] bool names_its_archive(const Document& document, const std::filesystem::path& path);

/// The document has to fit its archive. A member that an edit has removed is left out.
[[nodiscard]] OutputPlan plan_archive(const Document& document);

}  // namespace ferry::detail

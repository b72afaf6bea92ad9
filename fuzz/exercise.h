// Runs the library's operations on a document that a parser has accepted, and aborts if an invariant fails.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "graph/document.h"
#include "io/layout.h"

namespace ferry::fuzz {

/// Prints `invariant` and aborts unless it holds.
void require(bool holds, std::string_view invariant);

/// Runs `step`, and returns false if it throws a ferry::Error. That is a valid answer to any input if its
/// message is safe to print. Any other exception is a bug.
bool attempt(const std::function<void()>& step);

[[nodiscard]] std::string bytes_of(const detail::Layout& layout);

/// Checks that the output in either format opens again, and that a torch file has the same values as the
/// input.
void check_rewriting(const detail::Document& document);

/// Lists, verifies, sanitizes, rewrites and edits the document.
void exercise(detail::Document opened);

}  // namespace ferry::fuzz

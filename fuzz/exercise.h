// What is done with a document that a parser has accepted. A broken promise aborts.
#pragma once

#include <functional>
#include <string>
#include <string_view>

#include "graph/document.h"
#include "io/layout.h"

namespace ferry::fuzz {

/// Aborts with the message unless the promise holds.
void require(bool holds, std::string_view promise);

/// Runs `step`. A ferry::Error is a right answer to any input, if it is safe to print. No other exception is.
bool attempt(const std::function<void()>& step);

[[nodiscard]] std::string bytes_of(const detail::Layout& layout);

/// The output of either format opens again, and a torch file differs in no value.
void check_rewriting(const detail::Document& document);

/// Lists, verifies, plans a load, rewrites and edits.
void exercise(detail::Document& document);

}  // namespace ferry::fuzz

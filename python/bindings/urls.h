// Lends the engine a `Session` of `_io/remote` as its UrlSystem.
#pragma once

#include "base/urls.h"
#include "bindings.h"

namespace ferry::python {

/// Returns null for None. The session's exceptions reach the caller as they are.
[[nodiscard]] std::shared_ptr<UrlSystem> python_urls(nb::handle session);

void bind_urls(nb::module_& module);

}  // namespace ferry::python

// Lets Python read a large bytes value of a document straight into the object that is to hold it.
#pragma once

#include "bindings.h"
#include "io/source.h"

namespace ferry::python {

struct LargeBytes {
  SourcePtr source;
};

void bind_large_bytes(nb::module_& module);

}  // namespace ferry::python

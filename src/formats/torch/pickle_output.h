// Plans what pickle.dump or joblib.dump would write, for libraries that load their models that way.
#pragma once

#include "formats/formats.h"

namespace ferry::detail {

[[nodiscard]] OutputPlan plan_plain_pickle(const Document& document, bool as_joblib);

}  // namespace ferry::detail

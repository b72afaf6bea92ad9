// Finds where a checkpoint holds much data outside tensors.
#pragma once

#include <span>
#include <string>
#include <vector>

#include "graph/document.h"

namespace ferry::detail {

struct OtherDataSurvey {
  std::uint64_t nbytes = 0;        ///< This counts all that is not a tensor, large or small.
  std::vector<OtherData> holders;  ///< The largest comes first.
};

/// Surveys what `selectors` select, or the whole document.
[[nodiscard]] OtherDataSurvey survey_other_data(const Document& document,
                                                std::span<const std::string> selectors = {});

}  // namespace ferry::detail

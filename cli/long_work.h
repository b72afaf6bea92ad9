// Work that can take a while: a progress bar, and a clean stop on a signal.
#pragma once

#include <functional>
#include <string_view>

#include "tensorferry/progress.h"

namespace ferry::cli {

/// Shows a bar if standard error is a terminal and the work lasts. SIGINT, SIGTERM and SIGHUP cancel it
/// through its Progress, so that it cleans up, and then end the process. The same signal again ends it at
/// once.
void run_long_work(std::string_view verb, const std::function<void(const Progress&)>& work);

}  // namespace ferry::cli

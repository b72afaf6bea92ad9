// Gives long operations a progress bar, and a clean stop on a signal.
#pragma once

#include <functional>
#include <string_view>

#include "tensorferry/progress.h"

namespace ferry::cli {

/// Runs `work`, with a progress bar if standard error is a terminal and the work takes a while. SIGINT,
/// SIGTERM and SIGHUP cancel the work through its Progress, so that it cleans up, and then end the process.
/// The same signal a second time ends the process at once.
void run_long_work(std::string_view verb, const std::function<void(const Progress&)>& work);

}  // namespace ferry::cli

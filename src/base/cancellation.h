// Lets code that waits for long, as for a server, find out that the work around it has been given up.
#pragma once

#include <functional>

namespace ferry::detail {

/// While this lives, check_cancelled() on the same thread calls `check`, which throws to cancel. An empty
/// `check` instead hides those of the enclosing scopes, as cleaning up needs.
class CancellationScope {
 public:
  explicit CancellationScope(std::function<void()> check);
  CancellationScope(const CancellationScope&) = delete;
  CancellationScope& operator=(const CancellationScope&) = delete;
  ~CancellationScope();

 private:
  friend void check_cancelled();

  std::function<void()> check_;
  const CancellationScope* outer_;
};

/// Runs the checks of this thread's scopes.
void check_cancelled();

}  // namespace ferry::detail

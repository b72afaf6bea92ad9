#include "base/cancellation.h"

#include <utility>

namespace ferry::detail {
namespace {

thread_local const CancellationScope* innermost_cancellation = nullptr;

}  // namespace

CancellationScope::CancellationScope(std::function<void()> check)
    : check_(std::move(check)), outer_(std::exchange(innermost_cancellation, this)) {}

CancellationScope::~CancellationScope() { innermost_cancellation = outer_; }

void check_cancelled() {
  for (const auto* scope = innermost_cancellation; scope != nullptr && scope->check_; scope = scope->outer_)
    scope->check_();
}

}  // namespace ferry::detail

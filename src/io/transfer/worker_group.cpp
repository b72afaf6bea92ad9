#include "io/transfer/worker_group.h"

#include <algorithm>
#include <vector>

#include "base/cancellation.h"

namespace ferry::detail {
namespace {

constexpr std::chrono::milliseconds kReportInterval{20};

/// Unwinds a thread after another has failed. It is never the first exception, so no caller sees it.
struct Stopped : std::exception {};

}  // namespace

void WorkerGroup::run(std::size_t threads, const std::function<void()>& work) {
  advance(0);
  const auto help = [&] {
    attempt(work);
    const std::scoped_lock lock(mutex_);
    ++finished_helpers_;
    changed_.notify_all();
  };
  std::vector<std::thread> helpers;
  while (helpers.size() + 1 < threads) {
    try {
      helpers.emplace_back(help);
    } catch (const std::exception&) {
      break;  // At a limit on threads the work only takes longer.
    }
  }
  attempt(work);
  attempt([&] { wait_until([&] { return finished_helpers_ == helpers.size(); }); });
  for (std::thread& helper : helpers) helper.join();
  if (failure_) std::rethrow_exception(failure_);
  if (progress_) progress_(total_, total_);
}

void WorkerGroup::advance(std::uint64_t bytes) {
  if (stopped_) throw Stopped{};
  if (!progress_) return;
  const std::uint64_t done = done_ += bytes;
  if (!reports() || Clock::now() < next_report_) return;
  const CancellationScope apart({});  // Whatever the callback waits for must not call it again.
  progress_(std::min(done, total_), total_);
  next_report_ = Clock::now() + kReportInterval;
}

void WorkerGroup::await_turn(std::size_t turn) {
  wait_until([&] { return turn_ == turn; });
}

void WorkerGroup::end_turn() {
  const std::scoped_lock lock(mutex_);
  ++turn_;
  changed_.notify_all();
}

void WorkerGroup::attempt(const std::function<void()>& work) noexcept {
  try {
    const CancellationScope cancellation([this] { advance(0); });
    work();
  } catch (...) {
    const std::scoped_lock lock(mutex_);
    if (!failure_) failure_ = std::current_exception();
    stopped_ = true;
    changed_.notify_all();
  }
}

void WorkerGroup::wait_until(const std::function<bool()>& ready) {
  std::unique_lock lock(mutex_);
  // The calling thread must keep reporting while it waits, or slow work could not be cancelled.
  while (!changed_.wait_for(lock, kReportInterval, [&] { return stopped_ || ready(); })) {
    lock.unlock();
    advance(0);
    lock.lock();
  }
  if (stopped_) throw Stopped{};
}

}  // namespace ferry::detail

// The threads of one read or write. They end with it, so there is no thread pool for a fork to break.
#pragma once

#include <atomic>
#include <chrono>
#include <condition_variable>
#include <cstddef>
#include <cstdint>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>

#include "tensorferry/progress.h"

namespace ferry::detail {

/// The first exception on any thread stops the others at their next advance() or await_turn().
class WorkerGroup {
 public:
  WorkerGroup(Progress progress, std::uint64_t total) : progress_(std::move(progress)), total_(total) {}

  /// Runs `work` on up to `threads` threads, the calling one among them. Rethrows the first exception once
  /// all have ended. Call it once, on the thread that constructed the group.
  void run(std::size_t threads, const std::function<void()>& work);

  /// Returns the next of the task numbers 0, 1, 2 and so on. Each number goes to one thread.
  [[nodiscard]] std::size_t claim() { return claimed_.fetch_add(1); }

  /// Counts bytes as done. On the thread that called run(), it also reports progress regularly.
  void advance(std::uint64_t bytes);

  /// Waits until end_turn() has been called `turn` times, so that threads can take a step in order.
  void await_turn(std::size_t turn);
  void end_turn();

 private:
  using Clock = std::chrono::steady_clock;

  void attempt(const std::function<void()>& work) noexcept;
  void wait_until(const std::function<bool()>& ready);
  [[nodiscard]] bool reports() const { return progress_ && std::this_thread::get_id() == caller_; }

  Progress progress_;
  std::uint64_t total_;
  std::thread::id caller_ = std::this_thread::get_id();
  Clock::time_point next_report_;
  std::atomic<std::uint64_t> done_ = 0;
  std::atomic<std::size_t> claimed_ = 0;
  std::atomic<bool> stopped_ = false;

  std::mutex mutex_;  // It guards the members below.
  std::condition_variable changed_;
  std::exception_ptr failure_;
  std::size_t turn_ = 0;
  std::size_t finished_helpers_ = 0;
};

}  // namespace ferry::detail

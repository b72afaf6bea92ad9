#include "streams.h"

#include <algorithm>
#include <array>
#include <atomic>
#include <mutex>

#include "backend.h"

namespace ferry::sim {
namespace {

/// Like CUDA's pool, the streams of a device are few and are handed out in turn.
constexpr c10::StreamId kStreamsPerDevice = 64;

thread_local std::array<c10::StreamId, kMaxDevices> current_streams{};

struct Timelines {
  std::mutex mutex;
  std::unordered_map<c10::Stream, Clock> clocks;
  std::uint64_t copies = 0;
};

/// The instance is never destroyed, since streams can be used late in a process's exit.
Timelines& timelines() {
  static auto* const instance = new Timelines;
  return *instance;
}

void merge(Clock& into, const Clock& other) {
  for (const auto& [stream, number] : other) into[stream] = std::max(into[stream], number);
}

}  // namespace

c10::Stream current_stream(c10::Device device) {
  return c10::Stream(c10::Stream::UNSAFE, device,
                     current_streams.at(static_cast<std::size_t>(device.index())));
}

c10::Stream new_stream(c10::Device device) {
  static std::atomic<c10::StreamId> made = 0;
  return c10::Stream(c10::Stream::UNSAFE, device, 1 + made++ % kStreamsPerDevice);
}

c10::Stream exchange_stream(c10::Stream stream) {
  const c10::Stream old = current_stream(stream.device());
  current_streams.at(static_cast<std::size_t>(stream.device_index())) = stream.id();
  return old;
}

Event record_event(c10::Stream stream) {
  const auto now = std::chrono::steady_clock::now();
  if (!has_pending_copies()) return {{}, now};
  const std::scoped_lock lock(timelines().mutex);
  return {timelines().clocks[stream], now};
}

void wait_event(c10::Stream stream, const Event& event) {
  if (event.clock.empty()) return;
  const std::scoped_lock lock(timelines().mutex);
  merge(timelines().clocks[stream], event.clock);
}

std::uint64_t enqueue(c10::Stream stream) {
  const std::scoped_lock lock(timelines().mutex);
  return timelines().clocks[stream][stream] = ++timelines().copies;
}

void synchronize(const Event& event) { finish_copies(event.clock); }

void synchronize(c10::Stream stream) { synchronize(record_event(stream)); }

void synchronize(c10::Device device) {
  Clock all;
  {
    const std::scoped_lock lock(timelines().mutex);
    for (const auto& [stream, clock] : timelines().clocks) {
      if (stream.device() == device) merge(all, clock);
    }
  }
  finish_copies(all);
}

}  // namespace ferry::sim

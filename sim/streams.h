// Tracks which `non_blocking` copies a program has waited for.
//
// Every operator is done when its call returns, so streams do not order any computing. They exist to answer
// one question: would a real GPU be sure to have finished a copy by now? Each copy between pinned memory and
// a device stays pending until the host waits for its stream, or for a stream or event that comes after it.
#pragma once

#include <ATen/core/Tensor.h>
#include <c10/core/Stream.h>

#include <chrono>
#include <cstdint>
#include <unordered_map>

namespace ferry::sim {

/// A vector clock. For each stream it holds the number of the last copy that is known to come earlier.
using Clock = std::unordered_map<c10::Stream, std::uint64_t>;

struct Event {
  Clock clock;
  std::chrono::steady_clock::time_point time;
};

// streams.cpp

[[nodiscard]] c10::Stream current_stream(c10::Device device);
[[nodiscard]] c10::Stream new_stream(c10::Device device);
c10::Stream exchange_stream(c10::Stream stream);

[[nodiscard]] Event record_event(c10::Stream stream);
void wait_event(c10::Stream stream, const Event& event);

/// Returns the number of a new copy on `stream`.
[[nodiscard]] std::uint64_t enqueue(c10::Stream stream);

// These finish the copies that they wait for, and throw if the host has changed the memory of one.
void synchronize(const Event& event);
void synchronize(c10::Stream stream);
void synchronize(c10::Device device);

// copies.cpp

/// Performs every dense copy to, from or between simulated devices.
at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking);

[[nodiscard]] bool has_pending_copies();

/// Returns true if a copy into all of this storage is pending, so that PyTorch refuses to read it.
[[nodiscard]] bool is_being_filled(const c10::Storage& storage);

/// Finishes the copies that come before `clock`.
void finish_copies(const Clock& clock);

}  // namespace ferry::sim

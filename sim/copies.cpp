// Copies tensors, and catches a program that uses pinned memory while a `non_blocking` copy is pending.
//
// A copy to a device takes its values at once, and keeps a digest of the pinned source. A copy to the host
// holds its values back, and leaves the pinned target filled with bytes that read as NaN. If it covers the
// whole storage, PyTorch is also made to refuse any access to that. When the copy is waited for, a change of
// the pinned bytes is an error.
#include <ATen/core/LegacyTypeDispatch.h>
#include <c10/util/env.h>

#include <algorithm>
#include <atomic>
#include <bit>
#include <cstring>
#include <list>
#include <map>
#include <mutex>
#include <span>
#include <vector>

#include "backend.h"
#include "host_aliases.h"
#include "streams.h"

namespace ferry::sim {
namespace {

constexpr const char* kHowToWait =
    "\n  Wait for the copy first, with synchronize() on its stream, its device or an event. "
    "Or copy without non_blocking=True.";

struct PendingCopy {
  c10::Device device;
  Clock awaited;         ///< Several streams can read the same memory, and each has to be waited for.
  c10::Storage storage;  ///< This is the pinned one.
  std::span<char> bytes;
  at::ScalarType dtype;
  std::vector<std::int64_t> shape;
  std::size_t digest = 0;
  std::vector<char> held_back{};  ///< This is empty for a copy to a device.
  bool is_locked = false;
};

std::size_t digest_of(std::span<const char> bytes) {
  return std::hash<std::string_view>{}({bytes.data(), bytes.size()});
}

/// Makes every access to a storage's data throw `message`, or ends that if there is no message. Returns false
/// if this PyTorch cannot end it again. Only a template can ask whether it has the call.
bool set_access_error(auto& storage, const std::optional<std::string>& message) {
  if constexpr (requires { storage.clear_data_ptr_access_error_msg_(); }) {
    if (message) storage.release_data_and_set_meta_custom_data_ptr_error_msg_(message);
    if (!message) storage.clear_data_ptr_access_error_msg_();
    return true;
  }
  return false;
}

const char* address_of(const c10::Storage& storage) {
  return static_cast<const char*>(storage.unsafeGetStorageImpl()->_mutable_data_ptr_no_checks().get());
}

/// Returns the bytes from a host tensor's first element to its last, without the check of its storage.
std::span<char> extent_of(const at::Tensor& tensor) {
  std::int64_t elements = 1;
  for (std::int64_t d = 0; d < tensor.dim(); ++d) elements += (tensor.size(d) - 1) * tensor.stride(d);
  return {const_cast<char*>(address_of(tensor.storage())) + tensor.storage_offset() * tensor.element_size(),
          static_cast<std::size_t>(elements * tensor.element_size())};
}

/// Returns the entries of `copies` that are not known to come before `clock`.
Clock not_before(Clock copies, const Clock& clock) {
  std::erase_if(copies, [&](const auto& copy) {
    const auto seen = clock.find(copy.first);
    return seen != clock.end() && copy.second <= seen->second;
  });
  return copies;
}

class PendingCopies {
 public:
  /// The instance is never destroyed, since tensors can be copied late in a process's exit.
  static PendingCopies& instance() {
    static auto* const copies = new PendingCopies;
    return *copies;
  }

  bool any() const { return any_; }

  void add(PendingCopy copy) {
    // Copies whose tensors are gone would pile up in a program that never waits. Looking for them only at
    // some sizes keeps a long run of copies linear.
    finish([](Table& table, const auto& take) {
      if (table.size() > 16 && !std::has_single_bit(table.size())) return;
      for (auto at = table.begin(); at != table.end();) at = at->second.storage.unique() ? take(at) : ++at;
    });
    const std::scoped_lock lock(mutex_);
    table_.emplace(copy.bytes.data(), std::move(copy));
    any_ = true;
  }

  void finish_before(const Clock& clock) {
    finish([&](Table& table, const auto& take) {
      for (auto at = table.begin(); at != table.end();) {
        at->second.awaited = not_before(at->second.awaited, clock);
        at = at->second.awaited.empty() ? take(at) : ++at;
      }
    });
  }

  /// Finishes the copies of these bytes, for a new copy that comes after `clock`. Throws if one of them does
  /// not come earlier, unless both only read. Returns what is then still to be waited for.
  Clock make_way(std::span<char> bytes, const Clock& clock, bool writes) {
    Clock awaited;
    bool conflicts = false;
    finish([&](Table& table, const auto& take) {
      auto at = table.lower_bound(bytes.data());
      if (at != table.begin()) {
        const std::span<char> earlier = std::prev(at)->second.bytes;
        if (earlier.data() + earlier.size() > bytes.data()) --at;
      }
      for (; at != table.end() && at->first < bytes.data() + bytes.size(); at = take(at)) {
        Clock unordered = not_before(at->second.awaited, clock);
        conflicts = conflicts || (!unordered.empty() && (writes || !at->second.held_back.empty()));
        if (at->first == bytes.data() && at->second.bytes.size() == bytes.size())
          awaited = std::move(unordered);
      }
    });
    TORCH_CHECK(!conflicts, "Pinned memory was copied while a non_blocking copy on another stream or device ",
                "was still using it. On a real GPU the values would depend on timing.", kHowToWait);
    return awaited;
  }

  bool is_locked(const c10::Storage& storage) {
    const std::scoped_lock lock(mutex_);
    const auto found = table_.find(address_of(storage));
    return found != table_.end() && found->second.is_locked;
  }

 private:
  /// The key is the address of the bytes. No two ranges overlap, because a copy first finishes those in its
  /// way.
  using Table = std::map<const char*, PendingCopy>;

  /// Finishes the copies that `choose` takes out of the table.
  template <typename Choose>
  void finish(const Choose& choose) {
    if (!any_) return;
    // These outlive the lock, because freeing a storage can wait for Python's lock.
    std::list<PendingCopy> finished;
    const PendingCopy* raced = nullptr;
    {
      const std::scoped_lock lock(mutex_);
      choose(table_, [&](Table::iterator at) {
        const PendingCopy& copy = finished.emplace_back(std::move(at->second));
        if (copy.is_locked) set_access_error(*copy.storage.unsafeGetStorageImpl(), std::nullopt);
        // A storage that was resized has left this memory.
        const char* const start = address_of(copy.storage);
        if (at->first < start || at->first + copy.bytes.size() > start + copy.storage.nbytes())
          return table_.erase(at);
        if (digest_of(copy.bytes) != copy.digest) raced = &copy;
        std::ranges::copy(copy.held_back, copy.bytes.begin());
        return table_.erase(at);
      });
      any_ = !table_.empty();
    }
    TORCH_CHECK(
        raced == nullptr, "A pinned tensor (", raced->dtype, " ", c10::IntArrayRef(raced->shape),
        ") was overwritten while a non_blocking copy ", raced->held_back.empty() ? "to " : "from ",
        raced->device,
        " was still using it, at some line before this one. On a real GPU the values would depend on timing.",
        kHowToWait);
  }

  std::mutex mutex_;
  Table table_;
  std::atomic<bool> any_ = false;
};

/// CUDA copies in the background only if it can use the pinned memory as it lies.
bool runs_in_background(const at::Tensor& host, const at::Tensor& on_device) {
  const bool is_same_layout =
      host.is_contiguous() || (host.is_non_overlapping_and_dense() && host.strides() == on_device.strides());
  return is_same_layout && host.numel() == on_device.numel() && is_pinned(address_of(host.storage())) &&
         !c10::utils::check_env("CUDA_LAUNCH_BLOCKING").value_or(false);
}

void leave_pending(const at::Tensor& host, c10::Stream stream, bool is_target, Clock awaited) {
  awaited[stream] = enqueue(stream);
  PendingCopy copy{stream.device(), std::move(awaited), host.storage(),
                   extent_of(host), host.scalar_type(), host.sizes().vec()};
  if (is_target) {
    copy.held_back.assign(copy.bytes.begin(), copy.bytes.end());
    std::ranges::fill(copy.bytes, '\xff');
  }
  copy.digest = digest_of(copy.bytes);
  if (is_target && copy.bytes.size() == copy.storage.nbytes()) {
    copy.is_locked = set_access_error(
        *copy.storage.unsafeGetStorageImpl(),
        c10::str("This CPU tensor was used before its non_blocking copy from ", stream.device(),
                 " was waited for. On a real GPU its values might not have arrived.", kHowToWait));
  }
  PendingCopies::instance().add(std::move(copy));
}

}  // namespace

at::Tensor& copy(at::Tensor& to, const at::Tensor& from, bool non_blocking) {
  use_devices();
  const bool to_host = to.is_cpu();
  const at::Tensor& host = to_host ? to : from;
  const at::Tensor& on_device = to_host ? from : to;
  const bool crosses_bus = host.is_cpu() && host.has_storage() && to.numel() > 0 && host.numel() > 0;
  Clock awaited;
  if (crosses_bus && has_pending_copies()) {
    const Event now = record_event(current_stream(on_device.device()));
    awaited = PendingCopies::instance().make_way(extent_of(host), now.clock, to_host);
  }
  {
    const at::AutoDispatchBelowADInplaceOrView below_autograd;
    HostAliases aliases;
    aliases.to_host(to).copy_(aliases.to_host(from));
  }
  if (crosses_bus) {
    const c10::Stream stream = current_stream(on_device.device());
    if (non_blocking && runs_in_background(host, on_device)) {
      leave_pending(host, stream, to_host, std::move(awaited));
    } else if (to_host || !non_blocking) {
      synchronize(stream);
    }
  } else if (has_pending_copies() && is_simulated(to.device()) && is_simulated(from.device())) {
    // A copy between two devices makes the current stream of each wait for the other.
    wait_event(current_stream(to.device()), record_event(current_stream(from.device())));
    wait_event(current_stream(from.device()), record_event(current_stream(to.device())));
  }
  return to;
}

bool has_pending_copies() { return PendingCopies::instance().any(); }

bool is_being_filled(const c10::Storage& storage) {
  return has_pending_copies() && PendingCopies::instance().is_locked(storage);
}

void finish_copies(const Clock& clock) { PendingCopies::instance().finish_before(clock); }

}  // namespace ferry::sim

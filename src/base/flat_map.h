// A hash map in two arrays. With an entry per tensor, std::unordered_map's allocations and cache misses
// were a fifth of the time that opening a file takes.
#pragma once

#include <bit>
#include <cstdint>
#include <functional>
#include <utility>
#include <vector>

namespace ferry::detail {

/// Entries are only ever added. A pointer to a value lasts until the next insertion.
template <typename Key, typename Value>
class FlatMap {
 public:
  explicit FlatMap(std::size_t expected = 0) : slots_(std::bit_ceil(2 * expected + 2)) {
    entries_.reserve(expected);
  }

  /// The key's value, and whether that is the one given here.
  std::pair<Value*, bool> try_emplace(const Key& key, Value value = {}) {
    if (2 * entries_.size() + 2 > slots_.size()) grow();
    const std::uint32_t hash = hash_of(key);
    Slot& slot = slots_[position(key, hash)];
    const bool added = slot.entry == 0;
    if (added) {
      entries_.emplace_back(key, std::move(value));
      slot = {hash, static_cast<std::uint32_t>(entries_.size())};
    }
    return {&entries_[slot.entry - 1].second, added};
  }

  [[nodiscard]] const Value* find(const Key& key) const {
    const Slot& slot = slots_[position(key, hash_of(key))];
    return slot.entry == 0 ? nullptr : &entries_[slot.entry - 1].second;
  }

 private:
  struct Slot {
    std::uint32_t hash = 0;
    std::uint32_t entry = 0;  ///< Counted from 1.
  };

  /// Multiplying spreads the standard hash of a pointer, which is the pointer.
  static std::uint32_t hash_of(const Key& key) {
    return static_cast<std::uint32_t>(std::uint64_t{std::hash<Key>()(key)} * 0x9E3779B97F4A7C15ULL >> 32U);
  }

  [[nodiscard]] std::size_t position(const Key& key, std::uint32_t hash) const {
    for (std::size_t at = hash;; ++at) {
      at &= slots_.size() - 1;
      const Slot& slot = slots_[at];
      if (slot.entry == 0 || (slot.hash == hash && entries_[slot.entry - 1].first == key)) return at;
    }
  }

  void grow() {
    for (const Slot& slot : std::exchange(slots_, std::vector<Slot>(slots_.size() * 4))) {
      if (slot.entry != 0) slots_[position(entries_[slot.entry - 1].first, slot.hash)] = slot;
    }
  }

  std::vector<Slot> slots_;
  std::vector<std::pair<Key, Value>> entries_;
};

}  // namespace ferry::detail

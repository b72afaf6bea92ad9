// Gives the devices their random numbers, all of which come from the CPU's kernels.
//
// A device's default generator draws from the CPU's, so that a seeded run gives the results of a run on the
// CPU. Under CUDA's name it does so only while both have the same seed, as after torch.manual_seed. With a
// seed or an offset of its own it is counter-based like CUDA's, and leaves the CPU's sequence alone.
#include <ATen/CPUGeneratorImpl.h>
#include <ATen/EmptyTensor.h>
#include <c10/util/ScopeExit.h>

#include <algorithm>
#include <cstring>
#include <deque>
#include <mutex>
#include <vector>

#include "backend.h"

namespace ferry::sim {
namespace {

using State = c10::intrusive_ptr<c10::TensorImpl>;

/// This is the whole state of a CUDA generator, as files hold it. The offset is a multiple of 4.
struct Position {
  std::uint64_t seed = 0;
  std::uint64_t offset = 0;

  static std::optional<Position> from(const c10::TensorImpl& state) {
    at::detail::check_rng_state(state);
    if (state.numel() != sizeof(Position)) return std::nullopt;
    Position position;
    std::memcpy(&position, state.data(), sizeof position);
    return position;
  }

  State state() const {
    at::TensorBase bytes = at::detail::empty_cpu({sizeof(Position)}, at::kByte);
    std::memcpy(bytes.mutable_data_ptr(), this, sizeof(Position));
    return bytes.getIntrusivePtr();
  }

  /// Returns the seed of the CPU sequence that stands for the numbers at this position.
  std::uint64_t host_seed() const { return offset == 0 ? seed : hash_of(this, sizeof *this); }

  static std::uint64_t hash_of(const void* data, std::size_t size) {
    return std::hash<std::string_view>{}({static_cast<const char*>(data), size});
  }
};

c10::GeneratorImpl& cpu_generator() { return *at::detail::getDefaultCPUGenerator().unsafeGetGeneratorImpl(); }

/// The CPU's state does not fit into an offset. So the latest states are kept here, and the offset is a
/// ticket for one of them. A ticket has check bits, which tell it from an offset that a program has computed.
class Tickets {
 public:
  static Tickets& instance() {
    static auto* const tickets = new Tickets;
    return *tickets;
  }

  static bool is_ticket(std::uint64_t offset) { return offset != 0 && offset == with_check_bits(offset); }

  std::uint64_t issue(const c10::GeneratorImpl& generator) {
    State state = generator.get_state();
    const std::uint64_t ticket =
        with_check_bits(Position::hash_of(state->data(), static_cast<std::size_t>(state->numel())) >> 2U);
    const std::scoped_lock lock(mutex_);
    if (states_.size() == kKept) states_.pop_back();
    if (states_.empty() || states_.front().first != ticket) states_.emplace_front(ticket, std::move(state));
    return ticket;
  }

  /// Restores the state that a ticket stands for. The ticket of another process changes nothing, since a
  /// program that resumes also restores the CPU's generator.
  void redeem(std::uint64_t ticket, c10::GeneratorImpl& generator) {
    const std::scoped_lock lock(mutex_);
    const auto found = std::ranges::find(states_, ticket, &std::pair<std::uint64_t, State>::first);
    if (found != states_.end()) generator.set_state(*found->second);
  }

 private:
  static constexpr std::size_t kKept = 4096;

  static std::uint64_t with_check_bits(std::uint64_t value) {
    const std::uint64_t high = value >> 32U;
    return high << 32U | (Position::hash_of(&high, sizeof high) & 0xFFFFFFFCU);
  }

  std::mutex mutex_;
  std::deque<std::pair<std::uint64_t, State>> states_;
};

c10::DispatchKeySet generator_keys() { return c10::DispatchKeySet(simulated_key(c10::DispatchKey::Dense)); }

/// Wraps a CPU generator, whose sequence and state it has. It also accepts CUDA's form of state.
struct WrappingGenerator final : c10::GeneratorImpl {
  WrappingGenerator(c10::Device device, at::Generator on_host)
      : GeneratorImpl(device, generator_keys()), host(std::move(on_host)) {}

  void set_current_seed(std::uint64_t seed) override { host.set_current_seed(seed); }
  std::uint64_t current_seed() const override { return host.current_seed(); }
  std::uint64_t seed() override { return host.seed(); }
  std::uint64_t get_offset() const override {
    return Tickets::instance().issue(*host.unsafeGetGeneratorImpl());
  }
  void set_offset(std::uint64_t offset) override { set_state(*Position{current_seed(), offset}.state()); }
  State get_state() const override { return host.unsafeGetGeneratorImpl()->get_state(); }
  void set_state(const c10::TensorImpl& state) override {
    const std::optional<Position> position = Position::from(state);
    if (!position) return host.unsafeGetGeneratorImpl()->set_state(state);
    host.set_current_seed(position->host_seed());
    Tickets::instance().redeem(position->offset, *host.unsafeGetGeneratorImpl());
  }
  GeneratorImpl* clone_impl() const override { return new WrappingGenerator(device(), host.clone()); }

  at::Generator host;
};

struct DefaultCudaGenerator final : c10::GeneratorImpl {
  explicit DefaultCudaGenerator(c10::Device device) : GeneratorImpl(device, generator_keys()) {}

  bool follows_cpu() const { return own.offset == 0 && own.seed == cpu_generator().current_seed(); }

  void set_current_seed(std::uint64_t seed) override {
    own = {seed, 0};
    if (follows_cpu()) cpu_generator().set_current_seed(seed);
  }
  std::uint64_t current_seed() const override { return own.seed; }
  std::uint64_t seed() override {
    own = {c10::detail::getNonDeterministicRandom(true), 0};
    return own.seed;
  }
  std::uint64_t get_offset() const override {
    return follows_cpu() ? Tickets::instance().issue(cpu_generator()) : own.offset;
  }
  void set_offset(std::uint64_t offset) override {
    own.offset = Tickets::is_ticket(offset) ? 0 : offset;
    if (Tickets::is_ticket(offset)) Tickets::instance().redeem(offset, cpu_generator());
  }
  State get_state() const override { return Position{own.seed, get_offset()}.state(); }
  void set_state(const c10::TensorImpl& state) override {
    if (const std::optional<Position> position = Position::from(state)) {
      own.seed = position->seed;
      return set_offset(position->offset);
    }
    cpu_generator().set_state(state);
    own = {cpu_generator().current_seed(), 0};
  }
  GeneratorImpl* clone_impl() const override {
    auto* const copy = new WrappingGenerator(device(), at::detail::createCPUGenerator());
    copy->set_state(*get_state());
    return copy;
  }

  Position own{cpu_generator().current_seed(), 0};
};

thread_local bool lends_defaults = false;

std::vector<at::Generator>& default_generators() {
  static auto* const generators = new std::vector<at::Generator>;
  return *generators;
}

}  // namespace

void make_default_generators() {
  for (int index = 0; index < device_count(); ++index) {
    const c10::Device device(simulated_type(), static_cast<c10::DeviceIndex>(index));
    default_generators().push_back(simulates_cuda() ? at::make_generator<DefaultCudaGenerator>(device)
                                                    : at::make_generator<WrappingGenerator>(
                                                          device, at::detail::getDefaultCPUGenerator()));
  }
}

const at::Generator& default_generator(c10::Device device) {
  return default_generators().at(static_cast<std::size_t>(existing(device).index()));
}

void lend_default_generators(bool lend) { lends_defaults = lend; }

at::Generator new_generator(c10::Device device) {
  if (lends_defaults) return default_generator(device);
  return at::make_generator<WrappingGenerator>(existing(device), at::detail::createCPUGenerator());
}

void draw_on_host(c10::Device device, const std::optional<at::Generator>& generator,
                  const std::function<void(const std::optional<at::Generator>&)>& draw) {
  const at::Generator& chosen = generator ? *generator : default_generator(device);
  TORCH_CHECK(chosen.device().type() == device.type(), "Expected a '", device.type(),
              "' device type for generator but found '", chosen.device().type(), "'");
  if (const auto* wrapping = dynamic_cast<WrappingGenerator*>(chosen.unsafeGetGeneratorImpl()))
    return draw(wrapping->host);
  auto* const standard = dynamic_cast<DefaultCudaGenerator*>(chosen.unsafeGetGeneratorImpl());
  if (standard == nullptr) cannot_simulate("A generator that the real CUDA backend has made");
  if (standard->follows_cpu()) return draw(std::nullopt);

  // Not every random operator takes a generator, so the CPU's default one is borrowed for the call.
  static std::mutex borrowed;
  const std::scoped_lock lock(borrowed);
  const auto give_back =
      c10::make_scope_exit([saved = cpu_generator().get_state()] { cpu_generator().set_state(*saved); });
  cpu_generator().set_current_seed(standard->own.host_seed());
  standard->own.offset += 4;
  draw(std::nullopt);
}

}  // namespace ferry::sim

// Runs the collectives of torch.distributed for simulated CUDA tensors. A group's backend for CUDA is gloo,
// which is shown the devices' memory as CPU tensors. What NCCL would refuse is refused first.
#include <ATen/core/LegacyTypeDispatch.h>

#include <algorithm>
#include <array>
#include <memory>
#include <torch/csrc/distributed/c10d/ProcessGroup.hpp>
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"
#include "fallback.h"
#include "host_aliases.h"
#include "streams.h"

namespace ferry::sim {
namespace {

std::array<std::string, kMaxDevices> device_identities;

/// Runs `work`, and says so if it fails where only gloo would.
auto blaming_gloo(const auto& work) {
  try {
    return work();
  } catch (c10::Error& error) {
    if (error.msg().find("Gloo") != std::string::npos)
      error.add_context("NCCL is simulated on gloo. If NCCL takes this call, it cannot be simulated.");
    throw;
  }
}

/// Stands for gloo's work, and gives the device's tensors as its results in place of their aliases.
class DeviceWork final : public c10d::Work {
 public:
  DeviceWork(c10::intrusive_ptr<c10d::Work> on_host, std::shared_ptr<HostAliases> aliases, c10::Device device)
      : Work(-1, on_host->retrieveOpType()),
        on_host_(std::move(on_host)),
        aliases_(std::move(aliases)),
        device_(device) {}

  bool isCompleted() override { return on_host_->isCompleted(); }
  bool isSuccess() const override { return on_host_->isSuccess(); }
  std::exception_ptr exception() const override { return on_host_->exception(); }
  int sourceRank() const override { return on_host_->sourceRank(); }
  void abort() override { on_host_->abort(); }

  bool wait(std::chrono::milliseconds timeout) override {
    const bool is_done = blaming_gloo([&] { return on_host_->wait(timeout); });
    Work::synchronize();
    return is_done;
  }

  std::vector<at::Tensor> result() override {
    return on_device(on_host_->result(), *aliases_, device_).toTensorVector();
  }

  c10::intrusive_ptr<c10::ivalue::Future> getFuture() override {
    const auto future = on_host_->getFuture();
    const auto convert = [aliases = aliases_, device = device_](c10::ivalue::Future& done) {
      return on_device(done.value(), *aliases, device);
    };
    return future->then(convert, future->elementType());
  }

 private:
  /// The aliases are copied, because several threads may ask.
  static c10::IValue on_device(c10::IValue value, HostAliases aliases, c10::Device device) {
    map_tensors(value, [&](const at::Tensor& tensor) { return aliases.to_device(tensor, device); });
    return value;
  }

  c10::intrusive_ptr<c10d::Work> on_host_;
  std::shared_ptr<HostAliases> aliases_;
  c10::Device device_;
};

template <typename Class>
bool is_instance(const c10::IValue& value) {
  return value.isCustomClass() && *value.type() == *c10::getCustomClassType<c10::intrusive_ptr<Class>>();
}

/// NCCL wants a GPU of its own for each rank. The first rank to use one claims it in the group's store.
void check_rank_owns(c10d::ProcessGroup& group, c10::Device device) {
  // A group that was made as "gloo" has one backend for both types of device.
  const bool is_nccl = std::ranges::count(group.getDeviceTypes(), c10::Device(c10::DeviceType::CPU)) == 0 ||
                       group.getBackend(c10::DeviceType::CUDA) != group.getBackend(c10::DeviceType::CPU);
  const std::string& identity = device_identities.at(static_cast<std::size_t>(device.index()));
  if (!is_nccl || identity.empty()) return;
  const std::string rank = std::to_string(group.getRank());
  const std::vector<std::uint8_t> claim =
      group.getStore()->compareSet("tensorferry/" + identity, std::vector<std::uint8_t>(),
                                   std::vector<std::uint8_t>(rank.begin(), rank.end()));
  const std::string owner(claim.begin(), claim.end());
  TORCH_CHECK_WITH(DistBackendError, owner == rank, "Duplicate GPU detected: rank ", owner, " and rank ",
                   rank, " both on CUDA device ", device, ". NCCL fails in the same way.\n  ",
                   "Call torch.cuda.set_device(local_rank) in each rank before it makes its tensors.");
}

}  // namespace

void communicate_on_host(const c10::OperatorHandle& op, c10::DispatchKeySet keys, torch::jit::Stack* stack) {
  keys = keys & c10::DispatchKeySet(c10::DispatchKeySet::FULL_AFTER, c10::DispatchKey::BackendSelect);
  if (!keys.has_backend(c10::BackendComponent::CUDABit)) return op.redispatchBoxed(keys, stack);
  const std::span<c10::IValue> arguments = std::span(*stack).last(op.schema().arguments().size());
  check_devices(op, arguments);
  const c10::Device device = call_device(arguments);
  const std::string& name = op.schema().name();
  const bool is_barrier = name == "c10d::barrier";
  if (is_barrier) synchronize(current_stream(device));
  // NCCL takes these operators' tensors for flat buffers, whereas gloo would split their first dimension.
  const bool is_flat = name.starts_with("c10d::_") || name.ends_with("tensor_coalesced_");

  // Gloo works on a thread of its own, perhaps after the caller has dropped its tensors.
  const auto aliases = std::make_shared<HostAliases>(HostAliases::Lifetime::keeps_originals);
  for (c10::IValue& value : arguments) {
    // A barrier that is given no device guesses one from the rank, so it tells nothing.
    if (!is_barrier && is_instance<c10d::ProcessGroup>(value))
      check_rank_owns(*value.toCustomClass<c10d::ProcessGroup>(), device);
    // The tensors in a list of lists are copied one by one, so they may have any strides.
    const bool is_sent_as_it_lies = value.isTensor() || value.isTensorList();
    map_tensors(value, [&](const at::Tensor& tensor) {
      TORCH_CHECK_VALUE(!is_sent_as_it_lies || tensor.is_sparse() || tensor.is_non_overlapping_and_dense(),
                        "Tensors must be contiguous");
      const at::AutoDispatchBelowADInplaceOrView below_autograd;
      const at::Tensor alias = aliases->to_host(tensor);
      return is_flat ? alias.as_strided({alias.numel()}, {1}) : alias;
    });
  }
  // The keys still say CUDA, so the process group takes its backend for CUDA.
  blaming_gloo([&] { op.redispatchBoxed(keys, stack); });
  for (c10::IValue& result : std::span(*stack).last(op.schema().returns().size())) {
    map_tensors(result, [&](const at::Tensor& tensor) { return aliases->to_device(tensor, device); });
    if (!is_instance<c10d::Work>(result)) continue;
    if (auto work = result.toCustomClass<c10d::Work>())
      result =
          c10::intrusive_ptr<c10d::Work>(c10::make_intrusive<DeviceWork>(std::move(work), aliases, device));
  }
}

void identify_device(int device, std::string identity) {
  device_identities.at(static_cast<std::size_t>(device)) = std::move(identity);
}

void register_ddp_timer() {
  // DistributedDataParallel times its steps, and for a model on CUDA it would use the real runtime's events.
  const auto host_timer = [](c10::Device /*device*/) {
    return c10d::TimerRegistry()->Create(c10::DeviceType::CPU, c10::DeviceType::CPU);
  };
  c10d::TimerRegistry()->Register(c10::DeviceType::CUDA, host_timer, c10::REGISTRY_PREFERRED);
}

}  // namespace ferry::sim

// What crosses the bus when tensors on a device are saved and loaded.
#pragma once

#include <ATen/record_function.h>

#include <atomic>

#include "support.h"

namespace ferry::test {

/// Counts the copies between the host and a device, on every thread, while it lives.
class BusTraffic {
 public:
  BusTraffic() : handle_(at::addGlobalCallback(at::RecordFunctionCallback(count).needsInputs(true))) {
    copies = bytes = 0;
  }
  BusTraffic(const BusTraffic&) = delete;
  BusTraffic& operator=(const BusTraffic&) = delete;
  ~BusTraffic() { at::removeCallback(handle_); }

  static inline std::atomic<std::size_t> copies;
  static inline std::atomic<std::size_t> bytes;

 private:
  static std::unique_ptr<at::ObserverContext> count(const at::RecordFunction& call) {
    if (std::string_view(call.name()) != "aten::copy_") return nullptr;
    const at::Tensor& source = call.inputs()[1].toTensor();
    if (call.inputs()[0].toTensor().is_cpu() == source.is_cpu()) return nullptr;
    ++copies;
    bytes += source.nbytes();
    return nullptr;
  }

  at::CallbackHandle handle_;
};

TEST(Transfers, SmallTensorsShareThem) {
  Value state = Value::dict({});
  for (int i = 0; i < 100; ++i) state.set("t" + std::to_string(i), torch::rand({i + 1}).to(sim_device(2)));
  Buffers filled(state);
  for (const at::Tensor& buffer : filled.buffers()) buffer.zero_();
  const BusTraffic traffic;
  save(state, made("small.pt"));
  const Value loaded = load(made("small.pt"));
  load_into(filled, made("small.pt"));
  EXPECT_EQ(BusTraffic::copies, 3);
  EXPECT_EQ(distance(loaded, state), 0);
  EXPECT_EQ(distance(state_dict(filled), state), 0);
}

TEST(Transfers, ATransposedTensorCrossesOnceAlsoInInferenceMode) {
  const c10::InferenceMode inference;
  const at::Tensor weight = torch::rand({3001, 2003}).to(sim_device(2)).t();
  const BusTraffic traffic;
  save(Value::dict({{"weight", weight}}), made("transposed.safetensors"));
  EXPECT_EQ(BusTraffic::bytes, weight.nbytes());
  EXPECT_TRUE(load(made("transposed.safetensors"))["weight"].tensor().equal(weight.cpu()));
}

}  // namespace ferry::test

// Trains, saves, loads and moves a module on the last CUDA device, which `--simulate` provides. It needs no
// GoogleTest, so that a GPU host with no network can build it. tests/devices/test_cuda.py runs it.
#include <ATen/detail/MPSHooksInterface.h>
#include <tensorferry/sim.h>
#include <tensorferry/torch/checkpoint.h>
#include <tensorferry/torch/move.h>
#include <torch/cuda.h>
#include <torch/nn/modules/rnn.h>

#include <iostream>

namespace {

/// On a Mac, PyTorch has another accelerator built in, and would refuse a second.
struct MacHooks : at::MPSHooksInterface {
  [[nodiscard]] bool isBuilt() const { return true; }  // NOLINT: older versions have none to override.
};

struct Slope : torch::nn::Module {
  at::Tensor weight = register_parameter("weight", torch::zeros({1, 1}));
};

void train(Slope& model, c10::Device gpu) {
  const at::Tensor x = torch::linspace(0, 3, 16).unsqueeze(1).pin_memory().to(gpu, at::kFloat, true);
  for (int step = 0; step < 100; ++step) {
    (x.mm(model.weight) - 2 * x).square().mean().backward();
    const at::NoGradGuard no_grad;
    model.weight -= 0.1 * model.weight.grad();
    model.weight.mutable_grad().reset();
  }
}

/// cuDNN, which only a real GPU has, keeps a recurrent module's weights in one block.
void move_recurrent(c10::Device gpu) {
  torch::nn::LSTM lstm(3, 4);
  const at::Tensor x = torch::rand({5, 1, 3});
  const at::Tensor expected = std::get<0>(lstm(x));
  ferry::to(*lstm, {.device = gpu});
  const std::vector<at::Tensor> weights = lstm->parameters();
  TORCH_CHECK(weights.front().is_alias_of(weights.back()) == at::cudnn_is_acceptable(weights.front()));
  TORCH_CHECK(std::get<0>(lstm(x.to(gpu))).cpu().allclose(expected, 1e-2, 1e-3));
}

}  // namespace

int main(int argc, char** /*argv*/) try {
  if (argc > 1) {
    new (const_cast<at::MPSHooksInterface*>(&at::detail::getMPSHooks())) MacHooks;
    ferry::sim::enable({.devices = 2, .device_type = "cuda"});
  }
  TORCH_CHECK(torch::cuda::is_available());
  const c10::Device gpu(c10::kCUDA, static_cast<c10::DeviceIndex>(torch::cuda::device_count() - 1));
  torch::manual_seed(0);

  Slope model;
  ferry::to(model, {.device = gpu});
  train(model, gpu);
  torch::cuda::synchronize(gpu.index());
  ferry::save(model, "trained.pt");

  Slope loaded;
  ferry::load_into(loaded, "trained.pt", {.map = "auto"});
  TORCH_CHECK(loaded.weight.device() == gpu && loaded.weight.equal(model.weight));
  move_recurrent(gpu);
  std::cout << gpu << '\n';
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

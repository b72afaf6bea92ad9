// Fits a line on sim:3, then makes two mistakes that a run on the CPU would hide.
#include <tensorferry/sim.h>
#include <torch/types.h>

#include <iostream>

namespace {

at::Tensor fit_slope(const at::Tensor& x, const at::Tensor& y) {
  at::Tensor slope = torch::zeros({1}, x.options().requires_grad(true));
  for (int step = 0; step < 100; ++step) {
    (slope * x - y).square().mean().backward();
    const at::NoGradGuard no_grad;
    slope -= 0.1 * slope.grad();
    slope.mutable_grad().reset();
  }
  return slope;
}

template <typename Expected, typename Mistake>
void show(const Mistake& mistake) {
  try {
    mistake();
  } catch (const Expected& error) {
    std::cout << error.msg() << '\n';
  }
}

}  // namespace

int main() try {
  ferry::sim::enable({.devices = 4, .memory = 1 << 20});
  const at::Tensor x = torch::linspace(0, 3, 16, at::Device("sim:3"));
  const at::Tensor slope = fit_slope(x, 2 * x);
  std::cout << "slope " << slope.item<float>() << " on " << slope.device() << ", which holds "
            << ferry::sim::memory_allocated(3) << " bytes\n";

  show<c10::Error>([&] { return x + torch::ones({16}); });
  show<c10::OutOfMemoryError>([&] { return x.repeat({1 << 20}); });
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

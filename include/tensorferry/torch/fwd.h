#pragma once

// LibTorch's own headers for these are slow to compile, and references are all that the interface needs.

namespace torch::nn {
class Module;
}
namespace torch::jit {
struct Module;
}
namespace torch::optim {
class Optimizer;
}

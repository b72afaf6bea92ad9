// PyTorch has no call that says whether a backward pass has run, and asking by running one would start the
// very threads in question. The engine makes its thread pool at that moment, so this looks at that.
#include <torch/csrc/autograd/engine.h>

#include "backend.h"

namespace ferry::sim {
namespace {

struct EngineInsider : torch::autograd::Engine {
  static bool has_started(Engine& engine) { return engine.*(&EngineInsider::thread_pool_shared_) != nullptr; }
};

}  // namespace

bool autograd_has_started() {
  return EngineInsider::has_started(torch::autograd::Engine::get_default_engine());
}

}  // namespace ferry::sim

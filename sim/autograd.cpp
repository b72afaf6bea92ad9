// PyTorch has no call that says whether a backward pass has run, and running one to find out would start the
// autograd threads. The engine creates its thread pool on the first backward pass, so this checks for that
// pool.
#include <torch/csrc/autograd/engine.h>

#include "backend.h"

namespace ferry::sim {
namespace {

struct EngineAccess : torch::autograd::Engine {
  static bool has_started(Engine& engine) { return engine.*(&EngineAccess::thread_pool_shared_) != nullptr; }
};

}  // namespace

bool autograd_has_started() {
  return EngineAccess::has_started(torch::autograd::Engine::get_default_engine());
}

}  // namespace ferry::sim

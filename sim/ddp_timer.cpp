// DistributedDataParallel times its steps, and for a model on CUDA it would use the real runtime's events.
#include <torch/csrc/distributed/c10d/reducer_timer.hpp>

#include "backend.h"

namespace ferry::sim {

void register_ddp_timer() {
  const auto host_timer = [](c10::Device /*device*/) {
    return c10d::TimerRegistry()->Create(c10::DeviceType::CPU, c10::DeviceType::CPU);
  };
  c10d::TimerRegistry()->Register(c10::DeviceType::CUDA, host_timer, c10::REGISTRY_PREFERRED);
}

}  // namespace ferry::sim

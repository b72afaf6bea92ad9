// One translation unit, since LibTorch's headers take far longer to compile than any test.
#include "loading.h"
#include "moving.h"
#include "saving.h"

int main(int argc, char** argv) {
  testing::InitGoogleMock(&argc, argv);
  ferry::sim::enable({.devices = 4});
  torch::manual_seed(0);
  return RUN_ALL_TESTS();
}

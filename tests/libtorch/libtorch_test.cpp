// The tests are one translation unit, since LibTorch's headers take far longer to compile than any test.
#include "exclusions.h"
#include "loading.h"
#include "manual.h"
#include "moving.h"
#include "programs.h"
#include "saving.h"
#include "streaming.h"
#include "transfers.h"

/// tests/faults runs this as one of the writers that it injects faults into.
int copy(const char* source, const char* target) try {
  ferry::save(ferry::load(source), target);
  return 0;
} catch (const ferry::Error& error) {
  std::cerr << error.what() << '\n';
  return 1;
}

int main(int argc, char** argv) {  // NOLINT(bugprone-exception-escape)
  if (argc == 4 && std::string_view(argv[1]) == "copy") return copy(argv[2], argv[3]);
  testing::InitGoogleMock(&argc, argv);
  ferry::sim::enable({.devices = 4});
  torch::manual_seed(0);
  return RUN_ALL_TESTS();
}

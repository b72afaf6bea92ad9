// Rewrites a checkpoint so that it loads on a host with no GPU.

#include <tensorferry/checkpoint.h>

#include <iostream>

int main(int argc, char** argv) {
  if (argc != 3) {
    std::cerr << "usage: to_cpu INPUT OUTPUT\n";
    return 2;
  }
  try {
    auto checkpoint = ferry::Checkpoint::open(argv[1]);
    const auto report = checkpoint.edit({.map = ferry::Device("cpu")});
    for (const auto& move : report.moves) {
      std::cout << move.tensors << " tensors from " << move.from.str() << " to " << move.to.str() << '\n';
    }
    const auto saved = checkpoint.save(argv[2]);
    std::cout << "wrote " << argv[2] << " (" << saved.nbytes << " bytes)\n";
  } catch (const ferry::Error& error) {
    std::cerr << error.what() << '\n';
    return 1;
  }
}

// Helpers and modules that the parts of libtorch_test.cpp share.
#pragma once

#include <gmock/gmock.h>
#include <gtest/gtest.h>
#include <tensorferry/sim.h>
#include <tensorferry/torch.h>
#include <torch/nn/modules/activation.h>
#include <torch/nn/modules/batchnorm.h>
#include <torch/nn/modules/linear.h>
#include <torch/optim/adam.h>

#include <filesystem>
#include <string>

namespace ferry::test {

using testing::AllOf;
using testing::ElementsAre;
using testing::HasSubstr;
using testing::Not;

/// Returns a path in the folder that judge.py fills beforehand and reads afterwards.
inline std::filesystem::path made(const std::string& name) {
  return std::filesystem::path(FERRY_MADE) / name;
}
inline std::filesystem::path fixture(const std::string& name) {
  return std::filesystem::path(FERRY_SOURCE) / "tests/fixtures" / name;
}
/// A Lightning checkpoint on cuda:3, with state_dict/worst_image on the CPU.
inline std::filesystem::path lightning() {
  return std::filesystem::path(FERRY_SOURCE) / "examples/model.ckpt";
}

inline c10::Device sim_device(int index) { return {c10::kPrivateUse1, static_cast<c10::DeviceIndex>(index)}; }
inline std::string where(const Value& value) { return value.tensor().device().str(); }

/// Returns the message of the ferry::Error that `call` has to throw.
inline std::string failure(ErrorKind kind, const std::function<void()>& call) {
  try {
    call();
  } catch (const Error& error) {
    EXPECT_EQ(error.kind(), kind) << error.what();
    return error.what();
  }
  ADD_FAILURE() << "nothing was thrown";
  return {};
}

/// Returns the largest difference between two state dicts.
inline double distance(const Value& a, const Value& b) {
  EXPECT_THAT(a.keys(), testing::UnorderedElementsAreArray(b.keys()));
  at::Tensor most = torch::zeros({});
  for (const std::string& key : a.keys())
    most = most.maximum((a[key].tensor().cpu() - b[key].tensor().cpu()).abs().max());
  return most.item<double>();
}

/// The network() of judge.py.
struct Net : torch::nn::Module {
  at::Tensor forward(const at::Tensor& x) { return last(norm(first(x).tanh())); }

  torch::nn::Linear first = register_module("0", torch::nn::Linear(4, 8));
  torch::nn::BatchNorm1d norm = register_module("2", torch::nn::BatchNorm1d(8));
  torch::nn::Linear last = register_module("3", torch::nn::Linear(8, 2));
};

/// One tensor under two names, and a second tensor over the same memory.
struct Tied : torch::nn::Module {
  at::Tensor a = register_parameter("a", torch::rand({3}));
  at::Tensor b = register_parameter("b", a);
  at::Tensor c = register_parameter("c", a.detach());
};

/// A module with a copy of each tensor of a dict as a buffer, under its key.
struct Buffers : torch::nn::Module {
  explicit Buffers(const Value& tensors) {
    for (const auto& item : tensors.ivalue().toGenericDict())
      register_buffer(item.key().toStringRef(), item.value().toTensor().detach().clone());
  }

  at::Tensor operator[](const std::string& key) const { return named_buffers()[key]; }
};

/// Gives a module hooks that do nothing, so that it is loaded through memory and not by streaming.
template <typename Base>
struct WithHooks : Base, CheckpointHooks {
  using Base::Base;
};

/// An ordinary module around another.
template <typename Child>
struct Parent : torch::nn::Module {
  std::shared_ptr<Child> child = register_module("child", std::make_shared<Child>());
};

}  // namespace ferry::test

// Movable, ferry::to, audit and explain.
#pragma once

#include "saving.h"
#include "support.h"

namespace ferry::test {

struct Normal {
  void tensors(const TensorVisitor& visit) { visit("loc", loc); }

  at::Tensor loc = torch::zeros({2});
};

struct Decoder : BasicMovable<torch::nn::Cloneable<Decoder>> {
  Decoder() {
    Decoder::reset();
    track("image", &Decoder::image);
    track("counts", &Decoder::counts);
    track("best", &Decoder::best);
    track("named", &Decoder::named);
    track("prior", &Decoder::prior);
    track("transposed", &Decoder::transposed);
  }
  void reset() override {
    linear = register_module("linear", torch::nn::Linear(2, 2));
    const at::AutoGradMode with_grad(true);
    transposed = linear->weight.t();
  }
  void on_move(const Move& move) override {
    moves.push_back(
        c10::str(move.device, " ", move.dtype, " ", linear->weight.device(), " ", image.device()));
    by_hand = move(by_hand);
  }

  torch::nn::Linear linear = nullptr;
  at::Tensor image = torch::ones({2});
  at::Tensor counts = torch::ones({2}, at::kLong);
  at::Tensor by_hand = torch::ones({2});
  at::Tensor transposed;
  std::vector<std::pair<double, at::Tensor>> best{{0.5, torch::ones({2})}};
  std::map<std::string, std::optional<at::Tensor>> named{{"some", torch::ones({2})}, {"none", std::nullopt}};
  Normal prior;
  std::vector<std::string> moves;
};

inline void expect_on(const Decoder& decoder, c10::Device device, c10::ScalarType dtype) {
  for (const at::Tensor& tensor : {decoder.linear->weight, decoder.image, decoder.by_hand, decoder.transposed,
                                   decoder.best[0].second, *decoder.named.at("some"), decoder.prior.loc}) {
    EXPECT_EQ(tensor.device(), device);
    EXPECT_EQ(tensor.scalar_type(), dtype);
  }
  EXPECT_EQ(decoder.counts.device(), device);
  EXPECT_EQ(decoder.counts.scalar_type(), at::kLong);
  EXPECT_EQ(decoder.device(), device);
  EXPECT_EQ(decoder.dtype(), dtype);
}

TEST(Movables, FollowAnOrdinaryParentInEachOverload) {
  Parent<Parent<Decoder>> root;
  Decoder& decoder = *root.child->child;
  root.to(sim_device(1));
  expect_on(decoder, sim_device(1), at::kFloat);
  root.to(at::kDouble);
  expect_on(decoder, sim_device(1), at::kDouble);
  root.to(sim_device(2), at::kFloat);
  expect_on(decoder, sim_device(2), at::kFloat);
  EXPECT_THAT(decoder.moves,
              ElementsAre("sim:1 Float sim:1 sim:1", "sim:1 Double sim:1 sim:1", "sim:2 Float sim:2 sim:2"));
  decoder.transposed.sum().backward();
  EXPECT_TRUE(decoder.linear->weight.grad().cpu().equal(torch::ones({2, 2})));
}

TEST(Movables, AreNotSavedAndFollowALoad) {
  Parent<Decoder> model;
  save(model, made("movable.pt"));
  EXPECT_THAT(load(made("movable.pt"))["state_dict"].keys(),
              ElementsAre("child.linear.weight", "child.linear.bias"));
  load_into(model, made("movable.pt"), {.map = "sim:3"});
  expect_on(*model.child, sim_device(3), at::kFloat);
  EXPECT_EQ(model.child->moves.size(), 1);
}

TEST(Movables, MoveApartFromTheirClones) {
  Decoder original;
  const auto copy = std::dynamic_pointer_cast<Decoder>(original.clone());
  EXPECT_TRUE(copy->transposed.is_alias_of(copy->linear->weight));
  copy->to(sim_device(1));
  expect_on(*copy, sim_device(1), at::kFloat);
  expect_on(*std::dynamic_pointer_cast<Decoder>(original.clone(sim_device(2))), sim_device(2), at::kFloat);
  expect_on(original, at::kCPU, at::kFloat);
}

struct Weightless : Movable {};

TEST(Movables, KnowTheirPlaceWithoutWeights) {
  Parent<Weightless> model;
  to(model, {.device = sim_device(1), .dtype = at::kHalf});
  EXPECT_EQ(model.child->device(), sim_device(1));
  EXPECT_EQ(model.child->dtype(), at::kHalf);
}

TEST(To, BringsTheOptimizerAndLeavesIntegers) {
  Net net;
  optim::Adam optimizer(groups(net));
  resume(net, optimizer, made("adam.begun_in_python"));
  train(net, optimizer, 5, 10);
  to(net, {.device = sim_device(2), .optimizer = &optimizer});
  train(net, optimizer, 15, 10);
  EXPECT_LE(distance(state_dict(net), load(made("adam.ended_in_python"))), 1e-6);
  to(net, {.dtype = at::kDouble, .optimizer = &optimizer});
  for (const TensorRow& row : audit(net, &optimizer).tensors) {
    EXPECT_EQ(row.device.str(), "sim:2") << row.path;
    EXPECT_EQ(row.dtype, row.path == "2.num_batches_tracked" ? DType::int64 : DType::float64) << row.path;
  }
}

TEST(To, KeepsTiesAndCallsEachHookOnce) {
  Tied tied;
  const auto decoder = tied.register_module("decoder", std::make_shared<Decoder>());
  tied.register_module("again", decoder);
  to(tied, {.device = sim_device(1), .dtype = at::kDouble});
  EXPECT_TRUE(tied.c.is_alias_of(tied.b));
  expect_on(*decoder, sim_device(1), at::kDouble);
  EXPECT_EQ(decoder->moves.size(), 1);
}

TEST(To, ChangesNothingWhenMemoryRunsOut) {
  Net net;
  net.last->register_buffer("big", torch::zeros({1 << 20}));
  sim::enable({.devices = 4, .memory = 1 << 20});
  EXPECT_THROW(to(net, {.device = sim_device(1)}), c10::OutOfMemoryError);
  sim::enable({.devices = 4});
  EXPECT_TRUE(net.first->weight.is_cpu());
}

TEST(Audit, FindsStateThatWasLeftBehind) {
  Net net;
  optim::Adam optimizer(net.parameters());
  train(net, optimizer, 0, 1);
  net.to(sim_device(1));
  EXPECT_THAT(to_text(audit(net, &optimizer)),
              testing::ContainsRegex("optimizer/state/0/exp_avg [^\n]*belongs on sim:1"));
}

TEST(Audit, LetsAnAveragedCopyLiveElsewhere) {
  for (const std::string name : {"ema", "other"}) {
    Net net;
    net.to(sim_device(1));
    net.register_module(name, torch::nn::Linear(1, 1));
    for (const TensorRow& row : audit(net).tensors)
      EXPECT_EQ(row.belongs_on.has_value(), row.path.starts_with("other.")) << row.path;
  }
}

/// Returns the message of the LibTorch error that passes through explain().
inline std::string explained(torch::nn::Module& module, const std::function<at::Tensor()>& call) {
  try {
    explain(module, call);
  } catch (const c10::Error& error) {
    return error.what_without_backtrace();
  }
  return {};
}

TEST(Explain, AddsStraysToMismatchesOnly) {
  Parent<Decoder> model;
  Decoder& decoder = *model.child;
  model.to(sim_device(1));
  EXPECT_EQ(explain(model, [] { return 3; }), 3);
  EXPECT_THAT(explained(model, [&] { return decoder.image + torch::ones({2}); }), HasSubstr("no stray"));
  decoder.prior.loc = torch::zeros({2});
  EXPECT_THAT(explained(model, [&] { return decoder.image + decoder.prior.loc; }),
              AllOf(HasSubstr("same device"), HasSubstr("child.prior/loc"), HasSubstr("belongs on sim:1")));
  EXPECT_THAT(explained(model, [&] { return decoder.image.view({5}); }),
              AllOf(HasSubstr("invalid"), Not(HasSubstr("stray"))));
}

TEST(Explain, TellsDtypesFromDevices) {
  Parent<Decoder> model;
  const auto convolve = [&](const at::TensorOptions& input, const at::TensorOptions& weight) {
    return explained(model, [&] {
      return at::conv1d(torch::ones({1, 1, 2}, input), torch::ones({1, 1, 1}, weight),
                        torch::ones({1}, weight));
    });
  };
  EXPECT_THAT(convolve(at::kDouble, at::kFloat),
              AllOf(HasSubstr("should be the same"), Not(HasSubstr("stray"))));
  EXPECT_THAT(convolve(at::kCPU, sim_device(1)), HasSubstr("stray"));
  const auto thrown = [&](const char* message) {
    return explained(model, [&]() -> at::Tensor { TORCH_CHECK(false, message); });
  };
  EXPECT_THAT(thrown("Input type (CUDAHalfType) and weight type (CUDAFloatType) should be the same"),
              Not(HasSubstr("stray")));
  EXPECT_THAT(thrown("Input type (CPUFloatType) and weight type (CUDAFloatType) should be the same"),
              HasSubstr("stray"));
  EXPECT_THAT(thrown("Tensor for argument #2 'mat1' is on CPU, but expected it to be on GPU"),
              HasSubstr("stray"));
}

}  // namespace ferry::test

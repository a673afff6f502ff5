// Uses the engine's library without the service: one rank of a linear layer whose weight is cut by
// FSDP over tensor parallelism. Start ranks 0 to 3 with the same new FILE: library RANK FILE.
#include <ATen/ops/linear.h>
#include <torch/csrc/autograd/autograd.h>

#include <iostream>

#include "worker/engine/mesh/random.h"

int main(int argc, char** argv) {
  using lockstep::DistributedTensor, lockstep::Placement;
  if (argc != 3) {
    std::cerr << "usage: library RANK FILE\n";
    return 2;
  }
  lockstep::Process process(std::stoi(argv[1]), at::kCPU,
                            lockstep::ConnectThroughFile(argv[2], 4, at::kCPU, "127.0.0.1"));
  const lockstep::Mesh mesh(process, {{"data", 2}, {"tensor", 2}});
  lockstep::Random random(/*local_seed=*/process.rank());
  random.ManualSeed(7, mesh);

  // Each rank allocates and draws only its own blocks, of values that no layout changes.
  const DistributedTensor weight(mesh, {6, 4}, {Placement::ShardLast(0), Placement::Shard(0)},
                                 at::kFloat);
  const DistributedTensor input(mesh, {10, 4}, {Placement::Shard(0), Placement::Replicate()},
                                at::kFloat);
  random.Fill(weight, lockstep::DefaultUniform(weight.shape()));
  random.Fill(input, {lockstep::Distribution::kNormal, 0, 1});
  weight.local().requires_grad_();

  // Each data rank applies the gathered columns to rows of its own, so their gradients add up.
  const at::Tensor columns =
      weight.Redistribute({Placement::Replicate(), Placement::Shard(0)}).LocalForOwnUse();
  const at::Tensor term = at::linear(input.local(), columns).square().sum();
  const at::Tensor loss =
      DistributedTensor(mesh, {}, {Placement::Partial(), Placement::Partial()}, term).Whole();
  const at::Tensor gradient =
      weight.WithLocal(torch::autograd::grad({loss}, {weight.local()})[0]).Whole();

  const at::Tensor x = input.Whole();
  const at::Tensor by_hand = at::linear(x, weight.Whole()).t().mm(x).mul(2);
  const bool agrees = gradient.allclose(by_hand, 1e-4, 1e-5);
  std::cout << "loss " << loss.item()
            << (agrees ? "; the gradient is right\n" : "; the gradient is wrong\n");
  return agrees ? 0 : 1;
}

// Trains a two-layer network with the engine's library, without the service. Start ranks 0 to
// RANKS - 1 with the same new FILE: session RANK RANKS FILE. RANKS may be 1 to 6, and every choice
// prints the same losses and the same fingerprint.
#include "worker/engine/train/session.h"

#include <ATen/Parallel.h>
#include <ATen/ops/empty.h>

#include <iomanip>
#include <iostream>

#include "worker/engine/mesh/random.h"
#include "worker/engine/models/modules.h"

namespace {

constexpr int kMicroBatches = 6;
constexpr int64_t kRows = 16;  // In each micro-batch.
constexpr int64_t kFeatures = 4;

// The graph of one micro-batch. A unit is what is all-gathered at once, as under FSDP.
lockstep::Model MakeModel() {
  lockstep::Builder b(at::kFloat);
  const std::vector<lockstep::Bounds> any_matrix(2);
  lockstep::Term x = b.AddInput({.name = "input", .dtype = at::kFloat, .shape = any_matrix});
  const auto target = b.AddInput({.name = "target", .dtype = at::kFloat, .shape = any_matrix});
  b.BeginUnit("hidden");
  x = b.Call("aten::tanh", {lockstep::AddLinear(b, "hidden", x, kFeatures, 300)});
  b.BeginUnit("output");
  x = lockstep::AddLinear(b, "output", x, 300, 1);
  return b.Finish(b.Call("aten::mse_loss", {x, target}));
}

// The data must depend on the step and the micro-batch, and not on the rank that reads it.
lockstep::Tile ReadMicroBatch(int step, int number) {
  const at::Tensor input = at::empty({kRows, kFeatures});
  lockstep::Random(step * kMicroBatches + number)
      .Fill(input, {lockstep::Distribution::kUniform, -1, 1});
  return {number * kRows, kRows, {input, input.sum(1, /*keepdim=*/true).sin()}};
}

}  // namespace

int main(int argc, char** argv) {
  const int ranks = argc == 4 ? std::stoi(argv[2]) : 0;
  if (ranks < 1 || ranks > kMicroBatches) {
    std::cerr << "usage: session RANK RANKS FILE, with 1 to 6 ranks\n";
    return 2;
  }
  // The bits of some kernels depend on the number of threads.
  at::set_num_threads(1);
  lockstep::Process process(std::stoi(argv[1]), at::kCPU,
                            lockstep::ConnectThroughFile(argv[3], ranks, at::kCPU, "127.0.0.1"));
  const lockstep::Mesh mesh(process, lockstep::TrainingAxes({.shard = ranks}));
  const lockstep::Model model = MakeModel();
  lockstep::Session::Options options = {.deal = {.tiles = kMicroBatches, .shard = ranks},
                                        .seed = 7};
  options.optimizer.mutable_sgd()->set_momentum(0.9);
  lockstep::Session session(mesh, model, options);
  if (const absl::Status status = session.Initialise(); !status.ok()) {
    std::cerr << status.message() << '\n';
    return 1;
  }

  for (int step = 1; step <= 40; ++step) {
    std::vector<lockstep::Tile> micro_batches;
    for (const int number : session.own_tiles())
      micro_batches.push_back(ReadMicroBatch(step, number));
    session.Forward(step, micro_batches);
    session.Backward();
    session.Step(session.GradientNorm(), /*learning_rate=*/0.01);
    if (mesh.rank() == 0 && (step == 1 || step % 10 == 0))
      std::cout << "step " << step << " loss " << std::setprecision(17) << session.loss().mean()
                << '\n';
  }

  const std::vector<lockstep::Share> first_weight = {session.ShareOfState(0)};
  const uint64_t fingerprint = lockstep::Measure(mesh, first_weight).tensors[0].fingerprint;
  if (mesh.rank() == 0) std::cout << "fingerprint " << std::hex << fingerprint << '\n';
}

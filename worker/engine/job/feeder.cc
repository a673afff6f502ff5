#include "worker/engine/job/feeder.h"

#include <ATen/Parallel.h>
#include <c10/core/DeviceGuard.h>

#include "common/status.h"
#include "worker/engine/comm/timed_scope.h"

namespace lockstep {

Feeder::Tiles Feeder::NextStep() {
  const v1::JobSpec& spec = task_.spec;
  const TimedScope timed(kData, "read the batch");
  // On a CPU, reading plain tensors ahead would only take cores from the step.
  const size_t ahead = spec.data().has_workers()                       ? spec.data().workers()
                       : spec.data().has_images() || device_.is_cuda() ? 2
                                                                       : 0;
  for (; coming_.size() <= ahead && started_ < spec.steps(); ++started_) {
    coming_.push_back(
        std::async(ahead > 0 ? std::launch::async : std::launch::deferred,
                   [this, &spec, first = started_ * spec.batch_size() + spec.data().offset()] {
                     // A new thread would use all cores.
                     at::internal::lazy_init_num_threads();
                     // Pinning makes a context on the thread's device.
                     const c10::DeviceGuard guard(device_);
                     return Read(task_.samples, first, spec.batch_size(), spec.data().shuffle());
                   }));
  }
  Tiles tiles = coming_.front().get();
  coming_.pop_front();
  return OnDevice(std::move(tiles));
}

Feeder::Tiles Feeder::HeldOut(int64_t first, int64_t rows) const {
  return OnDevice(Read(task_.validation.value(), first, rows, /*shuffles=*/false));
}

Feeder::Tiles Feeder::Read(const Samples& samples, int64_t first, int64_t rows,
                           bool shuffles) const {
  const uint64_t seed = task_.spec.seed();
  const std::optional<uint64_t> order = shuffles ? std::optional(seed) : std::nullopt;
  if (first < 0) return BadInput("data.offset puts a step before the start of the data; remove it");
  // The length follows from the whole batch, so that dropout's masks do not depend on the cut.
  int64_t length = 0;
  if (samples.has_gaps()) {
    ASSIGN_OR_RETURN(length, samples.LengthOf(samples.Pick(first, rows, order)));
    // Each context slice needs a token.
    if (task_.cut.is_of_tokens) length = std::max<int64_t>(length, task_.cut.slices[kSpatialCut]);
  }
  std::vector<Tile> tiles;
  for (const int index : own_tiles_) {
    Tile& tile =
        tiles.emplace_back(Tile{task_.FirstRow(index, rows), task_.RowsOf(index, rows), {}});
    if (tile.rows == 0) continue;
    const int64_t position = first + tile.first_row;
    ASSIGN_OR_RETURN(tile.inputs, samples.Read(samples.Pick(position, tile.rows, order), seed,
                                               position, length));
    // From pinned memory, the copy to a GPU is queued and not waited for.
    for (at::Tensor& input : tile.inputs) {
      if (input.defined() && device_.is_cuda()) input = input.pin_memory();
    }
  }
  return tiles;
}

Feeder::Tiles Feeder::OnDevice(Tiles tiles) const {
  if (!tiles.ok()) return tiles;
  for (Tile& tile : *tiles) {
    tile.on_host = tile.inputs;
    for (at::Tensor& input : tile.inputs) {
      if (input.defined()) input = input.to(device_, /*non_blocking=*/true);
    }
  }
  return tiles;
}

}  // namespace lockstep

#pragma once

#include <deque>
#include <future>
#include <vector>

#include "worker/engine/job/task.h"
#include "worker/engine/train/session.h"

namespace lockstep {

// Reads a rank's micro-batches onto its device. It reads ahead on other threads if the data are
// images, the device is a GPU, or the job sets `data.workers`.
class Feeder {
 public:
  // `task` must outlive the feeder.
  Feeder(const Task& task, std::vector<int> own_tiles, at::Device device, int steps_done)
      : task_(task), own_tiles_(std::move(own_tiles)), device_(device), started_(steps_done) {}

  // Returns the micro-batches of the next step. The first call gives step `steps_done` + 1.
  absl::StatusOr<std::vector<Tile>> NextStep();
  // Returns the micro-batches of a validation batch: the `rows` samples from `first` on.
  absl::StatusOr<std::vector<Tile>> HeldOut(int64_t first, int64_t rows) const;

 private:
  using Tiles = absl::StatusOr<std::vector<Tile>>;

  Tiles Read(const Samples& samples, int64_t first, int64_t rows, bool shuffles) const;
  Tiles OnDevice(Tiles tiles) const;

  const Task& task_;
  std::vector<int> own_tiles_;
  at::Device device_;
  int64_t started_;
  std::deque<std::future<Tiles>> coming_;
};

}  // namespace lockstep

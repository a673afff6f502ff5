// Decides where a run goes. Pure functions.
#pragma once

#include <set>
#include <span>
#include <string>
#include <vector>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

struct WorkerView {
  v1::Worker worker;
  std::vector<int> free_slots;
  std::string lease = {};
};

struct Demand {
  int ranks = 1;
  // Of the job's largest run on this kind of device, which will need the same numerics.
  int largest_ranks = 1;
  // Unspecified means CUDA if any allowed worker has it, and else CPU.
  v1::Device device = v1::DEVICE_UNSPECIFIED;
  // Each is empty if any will do.
  std::string numerics = {};
  std::set<std::string> workers = {};
  bool has_one_rank_a_worker = false;
  // Each worker must have all of them.
  std::set<std::string> data_roots = {};
  // So many consecutive ranks share a worker, unless the workers could never hold the run that way.
  int block = 1;

  auto operator<=>(const Demand&) const = default;
};

struct Placement {
  struct Slot {
    size_t worker;  // Index into the views.
    int slot;
  };

  std::vector<Slot> slots;  // By rank; all of them or none.
  std::string reason;       // Why there are none.
  bool splits_blocks = false;
};

// The most ranks that could be placed now.
int Capacity(const Demand& demand, std::span<const WorkerView> workers);

// Uses the fullest worker that has room for all ranks, or else as few workers as it can.
Placement Place(const Demand& demand, std::span<const WorkerView> workers);

}  // namespace lockstep

// Chooses the slots for a run's ranks. These are pure functions.
#pragma once

#include <cstdint>
#include <set>
#include <span>
#include <string>
#include <vector>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

// A worker, and those of its slots that a placement may use.
struct WorkerView {
  v1::Worker worker;
  std::vector<int> free_slots;
  // The id of the worker's lease.
  std::string lease = {};
};

// What a run needs of the workers.
struct Demand {
  int ranks = 1;
  // The ranks of the job's largest run on this kind of device. All of a job's runs need the same
  // numerics, so the first to be placed must choose workers that can hold the largest too.
  int largest_ranks = 1;
  // Unspecified means CUDA if any allowed worker has it, and otherwise CPU.
  v1::Device device = v1::DEVICE_UNSPECIFIED;
  // The identities that the workers must have for vendor and for portable arithmetic. Empty allows
  // any.
  std::string numerics = {};
  std::string portable_numerics = {};
  // Whether the run may span different processors, on workers that have portable arithmetic.
  bool is_portable = false;
  // Whether workers that lack it are ruled out.
  bool needs_portable = false;
  // The names of the allowed workers. Empty allows all.
  std::set<std::string> workers = {};
  bool has_one_rank_a_worker = false;
  // Each worker must have all of these data roots.
  std::set<std::string> data_roots = {};
  // Whether workers of release 0.2 are ruled out.
  bool needs_later_release = false;
  // Each block of this many consecutive ranks shares a worker, which keeps tensor parallelism
  // within a host. Blocks are split only if the workers could never hold the run otherwise.
  int block = 1;

  auto operator<=>(const Demand&) const = default;
};

struct Placement {
  struct Slot {
    // An index into the workers that were offered.
    size_t worker;
    int slot;
  };

  // The slot of each rank, or nothing if the run cannot be placed now.
  std::vector<Slot> slots;
  // If there are no slots, the reason, as the user reads it.
  std::string reason;
  bool splits_blocks = false;
};

// Returns the most ranks that could be placed now.
int Capacity(const Demand& demand, std::span<const WorkerView> workers);

// Uses the fullest worker that has room for all ranks, or else as few workers as it can.
Placement Place(const Demand& demand, std::span<const WorkerView> workers);

}  // namespace lockstep

// Keeps ranks off the slots whose devices seem to be faulty.
#pragma once

#include <optional>
#include <string>
#include <vector>

#include "absl/time/time.h"
#include "coordinator/store/worker_store.h"

namespace lockstep {

// Counts a crash or a stall against a slot. The third in a row quarantines the slot for half an
// hour, and the result is then a sentence that says so. Faults an hour apart are not in a row.
std::optional<std::string> CountSlotFault(WorkerStore& workers, const std::string& worker, int slot,
                                          absl::Time date);

// Quarantines a slot whose device gave a wrong result until an admin uncordons its worker. Returns
// a sentence that says so.
std::string QuarantineUntilUncordoned(WorkerStore& workers, const std::string& worker, int slot,
                                      absl::Time date);

// Forgets the faults of a slot on which a rank has succeeded.
void ClearSlotFaults(WorkerStore& workers, const std::string& worker, int slot);

// Returns, in ascending order, which of a worker's `slots` slots are in quarantine on `date`.
std::vector<int> QuarantinedSlots(const v1::WorkerRecord& record, int slots, absl::Time date);

}  // namespace lockstep

#include "coordinator/cluster/quarantine.h"

#include <algorithm>

#include "absl/strings/str_cat.h"
#include "common/proto_time.h"

namespace lockstep {

std::optional<std::string> CountSlotFault(WorkerStore& workers, const std::string& worker, int slot,
                                          absl::Time date) {
  constexpr int kFaultsToQuarantine = 3;
  constexpr absl::Duration kFaultMemory = absl::Hours(1);
  constexpr absl::Duration kQuarantine = absl::Minutes(30);
  v1::WorkerRecord record = workers.Get(worker);
  v1::WorkerRecord::Slot& history = (*record.mutable_slots())[slot];
  const bool is_recent = date - FromProto(history.last_fault_time()) < kFaultMemory;
  history.set_faults(is_recent ? history.faults() + 1 : 1);
  *history.mutable_last_fault_time() = ToProto(date);
  const bool is_quarantined = history.faults() >= kFaultsToQuarantine;
  if (is_quarantined) *history.mutable_quarantine_end_time() = ToProto(date + kQuarantine);
  if (!workers.Put(record).ok() || !is_quarantined) return std::nullopt;
  return absl::StrCat("slot ", slot, " of worker ", worker, " failed ", history.faults(),
                      " times in a row, and gets no rank for ", absl::FormatDuration(kQuarantine));
}

std::string QuarantineUntilUncordoned(WorkerStore& workers, const std::string& worker, int slot,
                                      absl::Time date) {
  constexpr absl::Duration kCentury = absl::Hours(100 * 365 * 24);
  v1::WorkerRecord record = workers.Get(worker);
  *(*record.mutable_slots())[slot].mutable_quarantine_end_time() = ToProto(date + kCentury);
  workers.PutEvenIfUnsaved(record);
  return absl::StrCat("slot ", slot, " of worker ", worker,
                      " gave a wrong result, and gets no rank until `lockstep workers uncordon ",
                      worker, "`");
}

void ClearSlotFaults(WorkerStore& workers, const std::string& worker, int slot) {
  v1::WorkerRecord record = workers.Get(worker);
  if (record.mutable_slots()->erase(slot) > 0) workers.Put(record).IgnoreError();
}

std::vector<int> QuarantinedSlots(const v1::WorkerRecord& record, int slots, absl::Time date) {
  std::vector<int> quarantined;
  for (const auto& [slot, history] : record.slots()) {
    if (slot < slots && date < FromProto(history.quarantine_end_time()))
      quarantined.push_back(slot);
  }
  std::ranges::sort(quarantined);
  return quarantined;
}

}  // namespace lockstep

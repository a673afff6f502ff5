#include "coordinator/cluster/lease_table.h"

#include <algorithm>

#include "common/proto_time.h"
#include "common/status.h"

namespace lockstep {
namespace {

constexpr int kFaultsToQuarantine = 3;
constexpr absl::Duration kFaultMemory = absl::Hours(1);
constexpr absl::Duration kQuarantine = absl::Minutes(30);

}  // namespace

absl::Status Roster::Load() {
  ASSIGN_OR_RETURN(const auto records,
                   database_.Messages<v1::WorkerRecord>("SELECT message FROM workers", {}));
  for (const v1::WorkerRecord& record : records) records_[record.name()] = record;
  return absl::OkStatus();
}

Roster::Member& Roster::Add(Member member) {
  const std::string name = names_[member.lease] = member.worker.name();
  return members_[name] = std::move(member);
}

void Roster::Remove(const Member& member) { members_.erase(names_.extract(member.lease).mapped()); }

Roster::Member* Roster::Named(const std::string& name) {
  const auto found = members_.find(name);
  return found == members_.end() ? nullptr : &found->second;
}

absl::StatusOr<Roster::Member*> Roster::Holder(const std::string& lease) {
  const auto found = names_.find(lease);
  if (found == names_.end()) return absl::AbortedError("the worker's lease has ended");
  return &members_.at(found->second);
}

bool Roster::IsDraining(const Member& member) const {
  const auto found = records_.find(member.worker.name());
  return member.leaving || (found != records_.end() && found->second.drained());
}

v1::Worker Roster::Describe(const Member& member, absl::Time date) const {
  v1::Worker worker = member.worker;
  worker.set_draining(IsDraining(member));
  worker.clear_quarantined_slots();
  const v1::WorkerRecord record = RecordOf(worker.name());
  worker.set_cordoned(record.cordoned());
  for (const auto& [slot, history] : record.slots()) {
    if (slot < worker.slots() && date < FromProto(history.quarantine_end_time()))
      worker.add_quarantined_slots(slot);
  }
  std::ranges::sort(*worker.mutable_quarantined_slots());
  return worker;
}

absl::Status Roster::Drain(const std::string& name) {
  v1::WorkerRecord record = RecordOf(name);
  record.set_drained(true);
  return Store(record);
}

absl::Status Roster::Cordon(const std::string& name) {
  v1::WorkerRecord record = RecordOf(name);
  record.set_cordoned(true);
  return Store(record);
}

absl::Status Roster::Forget(const std::string& name) {
  RETURN_IF_ERROR(database_.Execute("DELETE FROM workers WHERE name = ?", {name}));
  records_.erase(name);
  return absl::OkStatus();
}

std::string Roster::Strike(const std::string& name, int slot, absl::Time date) {
  v1::WorkerRecord record = RecordOf(name);
  v1::WorkerRecord::Slot& history = (*record.mutable_slots())[slot];
  const bool is_recent = date - FromProto(history.last_fault_time()) < kFaultMemory;
  history.set_faults(is_recent ? history.faults() + 1 : 1);
  *history.mutable_last_fault_time() = ToProto(date);
  const bool is_out = history.faults() >= kFaultsToQuarantine;
  if (is_out) *history.mutable_quarantine_end_time() = ToProto(date + kQuarantine);
  if (!Store(record).ok() || !is_out) return "";
  return absl::StrCat("slot ", slot, " of worker ", name, " failed ", history.faults(),
                      " times in a row, and gets no rank for ", absl::FormatDuration(kQuarantine));
}

std::string Roster::Condemn(const std::string& name, int slot, absl::Time date) {
  v1::WorkerRecord record = RecordOf(name);
  *(*record.mutable_slots())[slot].mutable_quarantine_end_time() =
      ToProto(date + absl::Hours(100 * 365 * 24));
  // It must hold even if it cannot be stored.
  if (!Store(record).ok()) records_[name] = record;
  return absl::StrCat("slot ", slot, " of worker ", name,
                      " gave a wrong result, and gets no rank until `lockstep workers uncordon ",
                      name, "`");
}

void Roster::Acquit(const std::string& name, int slot) {
  v1::WorkerRecord record = RecordOf(name);
  if (record.mutable_slots()->erase(slot) > 0) Store(record).IgnoreError();
}

absl::Status Roster::Store(v1::WorkerRecord record) {
  RETURN_IF_ERROR(database_.Execute("REPLACE INTO workers VALUES (?, ?)",
                                    {record.name(), Database::Blob{record.SerializeAsString()}}));
  records_[record.name()].Swap(&record);
  return absl::OkStatus();
}

v1::WorkerRecord Roster::RecordOf(const std::string& name) const {
  if (const auto found = records_.find(name); found != records_.end()) return found->second;
  v1::WorkerRecord record;
  record.set_name(name);
  return record;
}

}  // namespace lockstep

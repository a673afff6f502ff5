#include "coordinator/store/worker_store.h"

#include "common/status.h"

namespace lockstep {

absl::Status WorkerStore::Load() {
  ASSIGN_OR_RETURN(const auto records,
                   database_.ReadMessages<v1::WorkerRecord>("SELECT message FROM workers", {}));
  for (const v1::WorkerRecord& record : records) records_[record.name()] = record;
  return absl::OkStatus();
}

const v1::WorkerRecord* WorkerStore::Find(const std::string& name) const {
  const auto found = records_.find(name);
  return found == records_.end() ? nullptr : &found->second;
}

v1::WorkerRecord WorkerStore::Get(const std::string& name) const {
  if (const v1::WorkerRecord* known = Find(name)) return *known;
  v1::WorkerRecord record;
  record.set_name(name);
  return record;
}

absl::Status WorkerStore::Put(const v1::WorkerRecord& record) {
  RETURN_IF_ERROR(database_.Execute("REPLACE INTO workers VALUES (?, ?)",
                                    {record.name(), Blob{record.SerializeAsString()}}));
  records_[record.name()] = record;
  return absl::OkStatus();
}

void WorkerStore::PutEvenIfUnsaved(const v1::WorkerRecord& record) {
  if (!Put(record).ok()) records_[record.name()] = record;
}

absl::Status WorkerStore::Erase(const std::string& name) {
  RETURN_IF_ERROR(database_.Execute("DELETE FROM workers WHERE name = ?", {name}));
  records_.erase(name);
  return absl::OkStatus();
}

}  // namespace lockstep

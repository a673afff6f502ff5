#pragma once

#include <map>
#include <string>

#include "coordinator/store/shared_database.h"
#include "lockstep/v1/record.pb.h"

namespace lockstep {

// Stores what outlasts a worker's lease: whether it is drained or cordoned, and the faults of its
// slots. Workers are identified by name. It keeps a copy in memory, and is not thread-safe.
class WorkerStore {
 public:
  // `database` must outlive the store.
  explicit WorkerStore(SharedDatabase& database) : database_(database) {}
  // Reads the stored records. Call it before any other method.
  absl::Status Load();

  // Returns null if nothing is stored under this name.
  const v1::WorkerRecord* Find(const std::string& name) const;
  // Returns a copy to change. An unknown name gives a record with nothing but that name.
  v1::WorkerRecord Get(const std::string& name) const;

  // Nothing changes if the record cannot be stored.
  absl::Status Put(const v1::WorkerRecord& record);
  // Like Put, but a record that cannot be stored still holds until the coordinator stops.
  void PutEvenIfUnsaved(const v1::WorkerRecord& record);
  absl::Status Erase(const std::string& name);

 private:
  SharedDatabase& database_;
  std::map<std::string, v1::WorkerRecord> records_;
};

}  // namespace lockstep

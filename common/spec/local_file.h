// Opens the files that a worker hands to its ranks, so that every read of them is checked.

#pragma once

#include <memory>
#include <string>

#include "absl/status/statusor.h"
#include "common/formats/blocks.h"
#include "common/io/file.h"
#include "lockstep/v1/rank.pb.h"

namespace lockstep {

// A read of a cached file is checked against its record, and a read of a file in a data root
// against its stamp. If that check fails, `on_damage` is called.
absl::StatusOr<std::shared_ptr<const Readable>> OpenLocalFile(const v1::LocalFile& file,
                                                              const DamageHandler& on_damage);

// Returns the content of the record's file. This fills in the format's version.
std::string SerialiseRecord(v1::CacheRecord record);

// Returns DataLoss if the record is damaged, or of another version.
absl::StatusOr<v1::CacheRecord> ReadRecord(const File& file);

// The `LocalFile.member` under which a rank gets the tokens of `data.text`, whose path is the
// text's.
std::string TokensMember(const v1::Data& data);

}  // namespace lockstep

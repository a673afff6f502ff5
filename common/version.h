#pragma once

namespace lockstep {

inline constexpr char kVersion[] = "0.2.0";

// The format of `Checkpoint` manifests and their shards. A checkpoint with an adapter has version
// 2, and any other has version 1.
inline constexpr int kCheckpointFormatVersion = 1;
inline constexpr int kAdapterCheckpointFormatVersion = 2;

// The newest format of the traces that lockstep.Recorder writes. Version 2 adds the files of single
// steps, and the losses.
inline constexpr int kTraceFormatVersion = 2;

// The newest format of the folders that `lockstep prepare` writes. Version 2 adds the targets.
inline constexpr int kPreparedFormatVersion = 2;

// The format of the records in a worker's cache.
inline constexpr int kCacheFormatVersion = 1;

// The layout of a cluster's objects in object storage.
inline constexpr int kBucketFormatVersion = 1;

// The format of the folders that `lockstep backup` writes.
inline constexpr int kBackupFormatVersion = 1;

}  // namespace lockstep

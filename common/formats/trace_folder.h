// The files of a trace, which is the folder that lockstep.Recorder writes.
#pragma once

#include <string>

namespace lockstep {

inline constexpr char kTraceFile[] = "trace.json";
inline constexpr char kInitialFile[] = "initial.safetensors";
inline constexpr char kBatchesFile[] = "batches.safetensors";
inline constexpr char kSketchesFile[] = "sketches.safetensors";

// The path of a trace's file, as `Job.inputs` spells it.
inline std::string FileOfTrace(const std::string& folder, const char* file) {
  return folder + (folder.ends_with('/') ? "" : "/") + file;
}

}  // namespace lockstep

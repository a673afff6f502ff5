// The files of a trace, which is the folder that lockstep.Recorder writes.
#pragma once

#include <string>
#include <string_view>

namespace lockstep {

inline constexpr char kTraceFile[] = "trace.json";
inline constexpr char kInitialFile[] = "initial.safetensors";
inline constexpr char kBatchesFile[] = "batches.safetensors";
inline constexpr char kSketchesFile[] = "sketches.safetensors";

// Since version 2, a trace has files of single steps. They are members of the trace's folder.
inline std::string FileOfStep(int step, const char* content) {
  return "step-" + std::to_string(step) + "-" + content + ".safetensors";
}

inline bool IsFileOfStep(std::string_view name) {
  return name.starts_with("step-") && name.ends_with(".safetensors");
}

// The path of any other of a trace's files, as `Job.inputs` spells it.
inline std::string FileOfTrace(const std::string& folder, const char* file) {
  return folder + (folder.ends_with('/') ? "" : "/") + file;
}

}  // namespace lockstep

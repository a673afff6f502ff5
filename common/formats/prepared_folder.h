// The folder that `lockstep prepare` writes; docs/data.md describes it.
#pragma once

#include <array>

namespace lockstep {

inline constexpr char kPreparedFile[] = "prepared.json";
inline constexpr char kPreparedTokensFile[] = "tokens.npy";
inline constexpr char kPreparedEndsFile[] = "ends.npy";
inline constexpr char kPreparedLabelsFile[] = "labels.npy";

// Only a folder of answers or of pairs has this file.
inline constexpr char kPreparedTargetsFile[] = "targets.npy";
inline constexpr auto kPreparedFiles = std::to_array<const char*>(
    {kPreparedFile, kPreparedTokensFile, kPreparedEndsFile, kPreparedLabelsFile});

}  // namespace lockstep

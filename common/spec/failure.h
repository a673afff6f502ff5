#pragma once

#include <string_view>

#include "common/text.h"
#include "lockstep/v1/report.pb.h"

namespace lockstep {

// The `Failure.location` of a damaged shard of the checkpoint that the attempt restores.
inline constexpr char kRestorePointLocation[] = "the restore point";

// Returns a failure whose text is shortened and made valid UTF-8, so that it can always be sent.
inline v1::Failure MakeFailure(v1::Failure::Kind kind, std::string_view text) {
  constexpr size_t kMaxBytes = 2500;
  v1::Failure failure;
  failure.set_kind(kind);
  failure.set_text(ValidUtf8(Shortened(text, kMaxBytes)));
  return failure;
}

// The failure of an attempt that the service ended although nothing was wrong with it.
inline v1::Failure Interruption(std::string_view text) {
  return MakeFailure(v1::Failure::INTERRUPTION, text);
}

}  // namespace lockstep

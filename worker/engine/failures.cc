#include "worker/engine/failures.h"

#include "absl/strings/match.h"
#include "absl/time/clock.h"
#include "common/spec/failure.h"
#include "worker/engine/job/auditor.h"

namespace lockstep {
namespace {

// A connection mostly breaks because another rank has ended, and that rank should report first.
constexpr absl::Duration kEchoDelay = absl::Seconds(3);

}  // namespace

v1::Failure Diagnose(std::string_view text) {
  // LibTorch appends debugging hints to the line of a CUDA error, which are cut off here.
  text = text.substr(0, text.find('\n', text.find("CUDA error")));
  const auto says = [&](const char* words) { return absl::StrContains(text, words); };
  if (says("_ALLOC_FAILED") || says("CUDA error: out of memory"))
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, text);
  const bool is_of_device = says("CUDA error") || says("cuDNN error");
  const bool is_of_job = says("_NOT_SUPPORTED") || says("device-side assert triggered");
  return MakeFailure(is_of_device && !is_of_job ? v1::Failure::CRASH : v1::Failure::PERMANENT,
                     text);
}

std::optional<v1::Failure> Catching(int rank, absl::FunctionRef<absl::Status()> work) {
  try {
    const absl::Status status = work();
    if (status.ok()) return std::nullopt;
    return MakeFailure(v1::Failure::PERMANENT, status.message());
  } catch (const CommunicationError& error) {
    absl::SleepFor(kEchoDelay);
    return MakeFailure(v1::Failure::LOST_TOUCH,
                       absl::StrCat("lost touch with another rank: ", error.what()));
  } catch (const WrongResult& error) {
    v1::Failure failure = MakeFailure(
        error.would_recur() ? v1::Failure::PERMANENT : v1::Failure::WRONG_RESULT, error.what());
    if (!error.rank()) failure.set_rank(-1);
    // Only the rank at fault reports, so that its worker names the right device.
    if (error.rank() && error.rank() != rank) absl::SleepFor(absl::InfiniteDuration());
    return failure;
  } catch (const c10::OutOfMemoryError& error) {
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, error.what_without_backtrace());
  } catch (const std::bad_alloc&) {
    return MakeFailure(v1::Failure::OUT_OF_MEMORY, "out of memory");
  } catch (const c10::Error& error) {
    return Diagnose(error.what_without_backtrace());
  } catch (const std::exception& error) {
    return Diagnose(error.what());
  }
}

}  // namespace lockstep

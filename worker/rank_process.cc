#include "worker/rank_process.h"

#include <fcntl.h>
#include <unistd.h>

#include <array>
#include <fstream>

#include "common/net/lease.h"
#include "common/spec/failure.h"
#include "common/status.h"
#include "common/text.h"
#include "google/protobuf/util/time_util.h"

namespace lockstep {
namespace {

constexpr size_t kMaxLineBytes = 4096;
// A rank's first lines are passed on as they come. Of the rest only the last are kept, as those
// explain a failure.
constexpr int64_t kFirstLines = 100'000;
constexpr int64_t kLastLines = 1000;

// How many processes Linux has killed for lack of memory, including for the limit of a control
// group.
int64_t MemoryKills() {
  std::ifstream counters("/proc/vmstat");
  std::string name;
  for (int64_t count = 0; counters >> name >> count;) {
    if (name == "oom_kill") return count;
  }
  return 0;
}

}  // namespace

absl::StatusOr<RankProcess> RankProcess::Start(const std::string& program, const v1::RankTask& task,
                                               const File& socket) {
  ASSIGN_OR_RETURN(const File input, File::InMemory(task.SerializeAsString()));
  std::array<int, 2> ends = {};
  if (pipe2(ends.data(), O_CLOEXEC) != 0) return absl::ErrnoToStatus(errno, "cannot make a pipe");
  File output(ends[0], "a rank's output");
  const File writer(ends[1], "a rank's output");
  fcntl(output.descriptor(), F_SETFL, O_NONBLOCK);
  ASSIGN_OR_RETURN(Subprocess process,
                   Subprocess::Start({.arguments = {program, "train"},
                                      .descriptors = {input.descriptor(), writer.descriptor(),
                                                      writer.descriptor(), socket.descriptor()}}));
  return RankProcess(std::move(process), std::move(output), task.rank());
}

bool RankProcess::Poll(v1::Report& report) {
  if (SteadyNow() - counted_ > absl::Seconds(10)) {
    const int64_t kills = MemoryKills();
    memory_kills_ = {std::min(memory_kills_[1], kills), kills};
    counted_ = SteadyNow();
  }
  // Polling before reading ensures that an ended process has written nothing after the last read.
  std::optional<absl::Status> end = process_.Poll();
  std::array<char, 1 << 16> buffer;  // As much as a pipe holds.
  const ssize_t count = read(output_.descriptor(), buffer.data(), buffer.size());
  for (ssize_t i = 0; i < count; ++i) {
    if (buffer[i] != '\n') line_ += buffer[i];
    if (buffer[i] == '\n' || line_.size() == kMaxLineBytes) EndLine(report);
  }
  if (end && !line_.empty()) EndLine(report);
  for (; end && !last_lines_.empty(); last_lines_.pop_front())
    *report.add_logs() = std::move(last_lines_.front());
  if (end && !end->ok()) *report.add_failures() = DescribeFailure(*end);
  return end.has_value();
}

v1::Failure RankProcess::DescribeFailure(const absl::Status& end) const {
  v1::Failure failure = MakeFailure(v1::Failure::CRASH, end.message());
  if (process_.fatal_signal() == SIGKILL && MemoryKills() > memory_kills_[0]) {
    failure = MakeFailure(
        v1::Failure::OUT_OF_MEMORY,
        "was killed as its host ran out of memory; use a larger cut.data or mesh.shard");
  }
  failure.set_rank(rank_);
  return failure;
}

void RankProcess::EndLine(v1::Report& report) {
  v1::LogLine line;
  *line.mutable_time() = google::protobuf::util::TimeUtil::GetCurrentTime();
  line.set_rank(rank_);
  if (++lines_ == kFirstLines + 1) {
    line.set_text(absl::StrCat("(after a rank's first ", kFirstLines, " lines, only its last ",
                               kLastLines, " are kept; they follow when it has ended)"));
    *report.add_logs() = line;
  }
  line.set_text(ValidUtf8(std::exchange(line_, {})));
  (lines_ <= kFirstLines ? *report.add_logs() : last_lines_.emplace_back()) = std::move(line);
  if (std::ssize(last_lines_) > kLastLines) last_lines_.pop_front();
}

}  // namespace lockstep

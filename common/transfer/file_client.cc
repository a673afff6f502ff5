#include "common/transfer/file_client.h"

#include <algorithm>
#include <deque>
#include <future>
#include <vector>

#include "absl/random/random.h"
#include "absl/synchronization/mutex.h"
#include "common/net/lease.h"
#include "common/status.h"
#include "common/transfer/signed_urls.h"

namespace lockstep {
namespace {

using FileStub = v1::FileService::Stub;

// Runs `produce(0)` to `produce(count - 1)`, several at once, and passes the results to `consume`
// in order. The first error ends it.
absl::Status InParallel(int64_t count,
                        absl::FunctionRef<absl::StatusOr<std::string>(int64_t)> produce,
                        absl::FunctionRef<absl::Status(int64_t, std::string_view)> consume) {
  constexpr int64_t kAtOnce = 8;
  std::deque<std::future<absl::StatusOr<std::string>>> pending;
  for (int64_t next = 0; next < count; ++next) {
    while (std::ssize(pending) < std::min(kAtOnce, count - next))
      pending.push_back(std::async(std::launch::async, produce, next + std::ssize(pending)));
    ASSIGN_OR_RETURN(const std::string result, pending.front().get());
    pending.pop_front();
    RETURN_IF_ERROR(consume(next, result));
  }
  return absl::OkStatus();
}

v1::DownloadFileRequest DownloadOf(const v1::LocateFileRequest& source) {
  v1::DownloadFileRequest request;
  request.set_digest(source.digest());
  request.set_checkpoint_id(source.checkpoint_id());
  request.set_team(source.team());
  return request;
}

}  // namespace

template <typename Request, typename Response>
absl::StatusOr<Response> FileClient::Ask(grpc::Status (FileStub::*method)(grpc::ClientContext*,
                                                                          const Request&,
                                                                          Response*),
                                         const Request& request, absl::Duration timeout) {
  Response response;
  absl::Status status;
  RETURN_IF_ERROR(options_.persist([&](grpc::ClientContext& rpc) {
    rpc.set_deadline(absl::ToChronoTime(absl::Now() + timeout));
    status = FromRpc((stub_.*method)(&rpc, request, &response));
    // The coordinator has answered, so it is for Insist to repeat the call.
    return IsStoreOutage(status) ? absl::OkStatus() : status;
  }));
  RETURN_IF_ERROR(status);
  return response;
}

absl::Status FileClient::Insist(absl::FunctionRef<absl::Status()> request) const {
  const absl::Time start = SteadyNow();
  absl::Duration pause = absl::Milliseconds(50);
  bool has_told = false;
  for (int refusals = 0;; pause = std::min(2 * pause, absl::Seconds(4))) {
    if (!options_.is_wanted()) return absl::CancelledError("stopped");
    absl::Status status = request();
    // The next try gets a new URL, which helps if this one or its credentials have expired.
    const bool may_have_expired = absl::IsPermissionDenied(status) && ++refusals < 4;
    if (!IsStoreOutage(status) && !may_have_expired) return status;
    const absl::Duration waited = SteadyNow() - start;
    if (waited > options_.patience) return status;
    if (waited > absl::Seconds(3) && !std::exchange(has_told, true)) options_.on_outage(status);
    const absl::Time end = SteadyNow() + pause * absl::Uniform(absl::BitGen(), 0.5, 1.0);
    while (SteadyNow() < end && options_.is_wanted()) absl::SleepFor(absl::Milliseconds(20));
  }
}

absl::Status FileClient::UploadInput(const Readable& file, const std::string& digest) {
  v1::GetFileRequest query;
  query.set_digest(digest);
  // The coordinator may read the whole file before it answers.
  absl::Status known =
      Insist([&] { return Ask(&FileStub::GetFile, query, absl::Hours(2)).status(); });
  if (!absl::IsNotFound(known)) return known;
  v1::StartUploadRequest request;
  request.mutable_file()->set_digest(digest);
  ASSIGN_OR_RETURN(const int64_t size, file.Size());
  request.mutable_file()->set_size_bytes(size);
  ASSIGN_OR_RETURN(const bool is_stored, UploadObject(file, request));
  return is_stored ? absl::OkStatus() : SendToCoordinator(file, digest);
}

absl::Status FileClient::SendToCoordinator(const Readable& file, const std::string& digest) {
  return options_.persist([&](grpc::ClientContext& context) {
    v1::File stored;
    const auto writer = stub_.UploadFile(&context, &stored);
    v1::UploadFileRequest request;
    request.set_digest(digest);
    bool open = writer->Write(request);
    request.clear_digest();
    absl::Status read = file.StreamAll([&](std::string_view bytes) {
      if (!options_.is_wanted()) return absl::CancelledError("stopped");
      request.set_chunk(bytes);
      open = open && writer->Write(request);
      return open ? absl::OkStatus() : absl::AbortedError("the coordinator ended the upload");
    });
    if (open && !read.ok()) {
      context.TryCancel();
      writer->Finish();
      return read;
    }
    writer->WritesDone();
    return FromRpc(writer->Finish());
  });
}

absl::StatusOr<bool> FileClient::UploadObject(const Readable& file,
                                              const v1::StartUploadRequest& request) {
  absl::StatusOr<v1::Upload> upload;
  const absl::Status started =
      Insist([&] { return (upload = Ask(&FileStub::StartUpload, request)).status(); });
  // A coordinator of release 0.2 lacks the method.
  if (absl::IsUnimplemented(started)) return false;
  RETURN_IF_ERROR(started);
  if (upload->part_bytes() == 0) return false;
  v1::FinishUploadRequest finish;
  *finish.mutable_upload() = *upload;
  const int64_t parts =
      std::max<int64_t>(request.file().size_bytes() - 1, 0) / upload->part_bytes();
  RETURN_IF_ERROR(InParallel(
      parts + 1,
      [&](int64_t index) { return SendPart(file, *upload, static_cast<int>(index) + 1); },
      [&](int64_t, std::string_view etag) {
        finish.add_etags(etag);
        return absl::OkStatus();
      }));
  RETURN_IF_ERROR(Insist([&] { return Ask(&FileStub::FinishUpload, finish).status(); }));
  return true;
}

absl::StatusOr<std::string> FileClient::SendPart(const Readable& file, const v1::Upload& upload,
                                                 int number) {
  const int64_t offset = (number - 1) * upload.part_bytes();
  std::string bytes(std::min(upload.part_bytes(), upload.request().file().size_bytes() - offset),
                    '\0');
  RETURN_IF_ERROR(file.ReadAt(offset, std::ssize(bytes), bytes.data()));
  v1::SignPartRequest request;
  *request.mutable_upload() = upload;
  request.set_number(number);
  request.set_content_md5(ContentMd5(bytes));
  std::string etag;
  RETURN_IF_ERROR(Insist([&]() -> absl::Status {
    ASSIGN_OR_RETURN(const v1::FileLocation target, Ask(&FileStub::SignPart, request));
    ASSIGN_OR_RETURN(etag, PutPart(target.url(), bytes, request.content_md5(), options_.is_wanted));
    return absl::OkStatus();
  }));
  return etag;
}

absl::StatusOr<v1::FileLocation> FileClient::Locate(const v1::LocateFileRequest& source) {
  absl::StatusOr<v1::FileLocation> location;
  RETURN_IF_ERROR(Insist([&] { return (location = Ask(&FileStub::LocateFile, source)).status(); }));
  return location;
}

absl::Status FileClient::Download(const v1::LocateFileRequest& source, ByteSink sink) {
  const absl::StatusOr<v1::FileLocation> location = Locate(source);
  if (!absl::IsUnimplemented(location.status())) RETURN_IF_ERROR(location.status());
  if (!location.ok() || location->url().empty())
    return ReceiveFromCoordinator(DownloadOf(source), sink);
  std::vector<Range> ranges;
  for (int64_t offset = 0; offset < location->size_bytes(); offset += kPartBytes)
    ranges.push_back({offset, std::min(kPartBytes, location->size_bytes() - offset)});
  return Read(source, ranges, [&](Range, std::string_view bytes) { return sink(bytes); });
}

absl::Status FileClient::Read(const v1::LocateFileRequest& source, std::span<const Range> ranges,
                              absl::FunctionRef<absl::Status(Range, std::string_view)> take) {
  // All ranges share one URL, which is replaced long before it expires, and after any error.
  absl::Mutex mutex;
  std::string shared_url;
  absl::Time renewal = absl::InfinitePast();
  const auto url_for = [&](bool is_repeat) -> absl::StatusOr<std::string> {
    const absl::MutexLock lock(mutex);
    if (!is_repeat && SteadyNow() < renewal) return shared_url;
    ASSIGN_OR_RETURN(const v1::FileLocation location, Ask(&FileStub::LocateFile, source));
    renewal = SteadyNow() + absl::Minutes(5);
    return shared_url = location.url();
  };
  const auto fetch = [&](int64_t index) -> absl::StatusOr<std::string> {
    const Range range = ranges[index];
    std::string bytes;
    bool is_repeat = false;
    RETURN_IF_ERROR(Insist([&]() -> absl::Status {
      ASSIGN_OR_RETURN(const std::string url, url_for(std::exchange(is_repeat, true)));
      if (!url.empty()) {
        ASSIGN_OR_RETURN(bytes, GetRange(url, range.offset, range.size, options_.is_wanted));
        return absl::OkStatus();
      }
      v1::DownloadFileRequest request = DownloadOf(source);
      request.set_offset(range.offset);
      request.set_length(range.size);
      bytes.clear();
      return ReceiveFromCoordinator(request, [&](std::string_view chunk) {
        bytes += chunk;
        return absl::OkStatus();
      });
    }));
    return bytes;
  };
  return InParallel(std::ssize(ranges), fetch, [&](int64_t index, std::string_view bytes) {
    return take(ranges[index], bytes);
  });
}

// An interrupted call goes on where it stopped.
absl::Status FileClient::ReceiveFromCoordinator(v1::DownloadFileRequest request, ByteSink sink) {
  return options_.persist([&](grpc::ClientContext& context) {
    return ReadAll(context, *stub_.DownloadFile(&context, request), [&](const auto& response) {
      if (!options_.is_wanted()) return absl::CancelledError("stopped");
      const auto size = std::ssize(response.chunk());
      request.set_offset(request.offset() + size);
      if (request.has_length()) request.set_length(request.length() - size);
      return sink(response.chunk());
    });
  });
}

}  // namespace lockstep

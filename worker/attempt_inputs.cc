#include "worker/attempt_inputs.h"

#include <algorithm>

#include "absl/cleanup/cleanup.h"
#include "absl/log/log.h"
#include "common/formats/model_folder.h"
#include "common/io/digest.h"
#include "common/spec/failure.h"
#include "common/spec/local_file.h"
#include "common/spec/rank_program.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "google/protobuf/text_format.h"
#include "worker/shard_sender.h"

namespace lockstep {
namespace {

const v1::Data& DataOf(const v1::JobSpec& run, bool is_validation) {
  return is_validation ? run.validation().data() : run.data();
}

}  // namespace

v1::Failure FailureOf(const absl::Status& error) {
  return MakeFailure(absl::IsUnavailable(error) ? v1::Failure::STORAGE : v1::Failure::PERMANENT,
                     error.message());
}

AttemptInputs::AttemptInputs(const WorkerContext& context, StorageLink& link,
                             const AttemptName& name, const v1::Assignment& assignment,
                             Path scratch, LocalInputs& inputs)
    : context_(context),
      link_(link),
      name_(name),
      assignment_(assignment),
      scratch_(std::move(scratch)),
      inputs_(inputs),
      run_(assignment.start_step() > 0 ? WithoutInitialWeights(assignment.spec())
                                       : assignment.spec()) {}

std::optional<v1::Failure> AttemptInputs::Collect() {
  const absl::Status status = CollectOrFail();
  if (status.ok()) return std::nullopt;
  return failure_.value_or(FailureOf(status));
}

absl::Status AttemptInputs::CollectOrFail() {
  RETURN_IF_ERROR(inputs_.Find({&run_, 1}, assignment_.inputs()));
  RETURN_IF_ERROR(DeclareRootFiles());
  const std::vector<InputPath> paths = InputPaths(run_);
  RETURN_IF_ERROR(inputs_.Fetch([&](const std::string& path) {
    return std::ranges::any_of(paths, [&](const InputPath& input) {
      return input.path == path && !input.field.ends_with("data.text");
    });
  }));
  for (const bool is_validation : {false, true}) {
    if (DataOf(run_, is_validation).has_text()) RETURN_IF_ERROR(AddTokens(is_validation));
  }
  return absl::OkStatus();
}

absl::Status AttemptInputs::DeclareRootFiles() {
  auto request = name_.In<v1::DeclareRootFilesRequest>();
  ASSIGN_OR_RETURN(*request.mutable_files(), inputs_.SurveyRoots(assignment_.root_files()));
  if (request.files().empty()) return absl::OkStatus();
  return link_.Call(&StorageLink::Stub::DeclareRootFiles, request).status();
}

absl::Status AttemptInputs::AddTokens(bool is_validation) {
  const v1::Data& data = DataOf(run_, is_validation);
  const std::string key = KeyOfTokens(data);
  bool was_fetched = false;
  const auto fetch_or_make = [&] {
    absl::StatusOr<Cache::Entry> fetched = FetchTokens(key);
    was_fetched = fetched.ok();
    const bool lacks = absl::IsNotFound(fetched.status()) || absl::IsDataLoss(fetched.status());
    return lacks ? MakeTokens(key, is_validation) : std::move(fetched);
  };
  ASSIGN_OR_RETURN(
      Cache::Entry tokens,
      context_.cache.FindOrMake(key, "", [&] { return link_.is_open(); }, fetch_or_make));
  if (!was_fetched) {
    // Without the published tokens, another worker only has to make its own.
    const absl::Status published = PublishTokens(tokens, is_validation);
    LOG_IF(WARNING, !published.ok() && link_.is_open())
        << "cannot share the tokens of " << data.text() << ": " << published.message();
  }
  inputs_.Add(data.text(), TokensMember(data), std::move(tokens));
  return absl::OkStatus();
}

std::string AttemptInputs::KeyOfTokens(const v1::Data& data) const {
  // The model gives the token that ends a document, and the range of the ids. The text format sorts
  // the keys of its config.
  v1::Model model = WithoutInitialWeights(run_).model();
  model.clear_weights();
  std::string text;
  google::protobuf::TextFormat::PrintToString(model, &text);
  absl::StrAppend(&text, context_.numerics, "\n", IsJsonLines(data.text()), TokensMember(data),
                  "\n", inputs_.IdentityOf(data.text(), ""));
  for (const std::string& folder : {model.hugging_face(), data.tokenizer_folder()}) {
    for (const std::string& member : inputs_.MembersOf(folder)) {
      if (member == kConfigFile || IsCompanion(member))
        absl::StrAppend(&text, "\n", member, inputs_.IdentityOf(folder, member));
    }
  }
  return DigestOf(text);
}

absl::StatusOr<Cache::Entry> AttemptInputs::FetchTokens(const std::string& key) {
  auto request = name_.In<v1::FindTokensRequest>();
  request.set_key(key);
  ASSIGN_OR_RETURN(const v1::LocateFileRequest source,
                   link_.Call(&StorageLink::Stub::FindTokens, request));
  const auto download = [&]() -> absl::StatusOr<Cache::Entry> {
    ASSIGN_OR_RETURN(const v1::FileLocation stored, link_.files().Locate(source));
    return context_.cache.Put(key, source.digest(), stored.size_bytes(),
                              [&](ByteSink sink) { return link_.files().Download(source, sink); });
  };
  absl::StatusOr<Cache::Entry> tokens = download();
  if (absl::IsDataLoss(tokens.status())) link_.ReportDamage(source).IgnoreError();
  return tokens;
}

absl::StatusOr<Cache::Entry> AttemptInputs::MakeTokens(const std::string& key, bool is_validation) {
  const std::string& text = DataOf(run_, is_validation).text();
  RETURN_IF_ERROR(inputs_.Fetch([&](const std::string& path) { return path == text; }));
  v1::TokeniseTask task;
  *task.mutable_run() = WithoutInitialWeights(run_);
  for (v1::LocalFile& file : inputs_.files()) *task.add_files() = std::move(file);
  task.set_is_validation(is_validation);
  task.set_output((scratch_ / "tokens").string());
  const absl::Cleanup tidy = [&] { Remove(task.output()); };
  const absl::StatusOr<v1::TokeniseResult> result =
      TokeniseWithEngine(task, [&] { return link_.is_open(); });
  if (absl::IsInternal(result.status()))
    failure_ = MakeFailure(v1::Failure::CRASH, result.status().message());
  RETURN_IF_ERROR(result.status());
  if (result->has_failure()) {
    const bool is_damage = result->failure().kind() == v1::Failure::DAMAGED_COPY;
    failure_ = is_damage ? inputs_.Distrust(result->failure()) : result->failure();
    return absl::AbortedError(failure_->text());
  }
  ASSIGN_OR_RETURN(const File tokens, File::OpenToRead(task.output()));
  ASSIGN_OR_RETURN(const int64_t bytes, tokens.Size());
  return Within("the tokens of " + text,
                context_.cache.Put(key, result->digest(), bytes,
                                   [&](ByteSink sink) { return tokens.StreamAll(sink); }));
}

absl::Status AttemptInputs::PublishTokens(const Cache::Entry& tokens, bool is_validation) {
  // Fewer tokens are made again in a second or two.
  constexpr int64_t kLeastBytes = 16 << 20;
  ASSIGN_OR_RETURN(const int64_t bytes, tokens.file.Size());
  if (!assignment_.shares_tokens() || assignment_.ranks(0).rank() != 0 || bytes < kLeastBytes)
    return absl::OkStatus();
  auto query = name_.In<v1::FindTokensRequest>();
  query.set_key(tokens.name);
  absl::Status known = link_.Call(&StorageLink::Stub::FindTokens, query).status();
  if (!absl::IsNotFound(known)) return known;
  auto request = name_.In<v1::PublishTokensRequest>();
  request.set_key(tokens.name);
  request.set_step(is_validation ? -2 : -1);
  request.set_digest(tokens.digest);
  RETURN_IF_ERROR(SendShard(link_, name_, request.step(), tokens.digest, tokens.file));
  return link_.Call(&StorageLink::Stub::PublishTokens, request).status();
}

}  // namespace lockstep

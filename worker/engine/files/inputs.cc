#include "worker/engine/files/inputs.h"

#include "common/io/digest.h"
#include "common/status.h"

namespace lockstep {

absl::StatusOr<Json> InputFile::ReadJson() const {
  constexpr int64_t kMaxJsonBytes = 256 << 20;
  ASSIGN_OR_RETURN(const std::string text, Within(name, file->ReadAll(kMaxJsonBytes)));
  return Within(name, ParseJsonObject(text));
}

absl::StatusOr<std::string> InputFile::Digest() const {
  Digester digester;
  RETURN_IF_ERROR(file->StreamAll([&](std::string_view bytes) {
    digester.Add(bytes);
    return absl::OkStatus();
  }));
  return digester.Finish();
}

void Inputs::Add(const std::string& path, const std::string& member, const Path& location) {
  AddOpener(path, member, [location]() -> absl::StatusOr<std::shared_ptr<const Readable>> {
    ASSIGN_OR_RETURN(File file, File::OpenToRead(location));
    return std::make_shared<const File>(std::move(file));
  });
}

absl::StatusOr<InputFile> Inputs::Open(const std::string& path, const std::string& member) const {
  const std::string name = member.empty() ? path : (Path(path) / member).string();
  const auto found = openers_.find({path, member});
  if (found == openers_.end()) return BadInput(name, " is missing");
  ASSIGN_OR_RETURN(std::shared_ptr<const Readable> file, found->second());
  return InputFile{name, std::move(file)};
}

}  // namespace lockstep

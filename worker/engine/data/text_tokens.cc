#include "worker/engine/data/text_tokens.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "common/io/digest.h"
#include "common/spec/run_spec.h"
#include "common/status.h"
#include "worker/engine/text/documents.h"
#include "worker/engine/text/tokenizer_folder.h"

namespace lockstep {
namespace {

// Returns no tokenizer for `tokenizer: bytes`, where each byte is its own token.
absl::StatusOr<std::optional<Tokenizer>> OpenTokenizer(const TextSource& source,
                                                       const Inputs& inputs) {
  if (source.spec.tokenizer() == v1::Data::BYTES) return std::nullopt;
  if (!inputs.Has(source.model_folder, "tokenizer.json")) {
    return BadInput(source.model_folder,
                    " has no tokenizer.json; save the tokenizer there, or give `tokenizer: bytes`");
  }
  const auto read = [&](const std::string& name) -> absl::StatusOr<Json> {
    if (!inputs.Has(source.model_folder, name)) return Json::object();
    ASSIGN_OR_RETURN(const InputFile file, inputs.Open(source.model_folder, name));
    return file.ReadJson();
  };
  ASSIGN_OR_RETURN(Tokenizer tokenizer, ReadTokenizerFolder(source.model_folder, read));
  return tokenizer;
}

// Returns the number of tokens, and appends them to `store` if there is one.
absl::StatusOr<int64_t> Tokenise(const TextSource& source, const Inputs& inputs,
                                 const InputFile& text, TextWork::Kind kind, AtomicFile* store) {
  ASSIGN_OR_RETURN(std::optional<Tokenizer> tokenizer, OpenTokenizer(source, inputs));
  const bool has_lines = IsJsonLines(source.spec.text());
  const std::optional<int64_t> end_token = tokenizer ? source.end_token : '\n';
  if (has_lines && !end_token) {
    return BadInput("each document of ", text.name,
                    " must end in the model's eos_token_id, and its ",
                    "config has none; give one in model.config");
  }
  const int64_t checked = std::max<int64_t>(source.spec.sequence_length(), 1 << 20);
  int64_t count = 0;
  TokenIds ids;
  const auto take = [&](std::string_view passage, bool ends_document) -> absl::Status {
    if (tokenizer && kind == TextWork::kCheck && count >= checked) return absl::OkStatus();
    ids.clear();
    if (tokenizer) {
      RETURN_IF_ERROR(tokenizer->Encode(passage, ends_document, ids));
    } else {
      for (const unsigned char byte : passage) ids.push_back(byte);
    }
    if (has_lines && (ids.empty() || ids.back() != end_token)) {
      ids.push_back(static_cast<int32_t>(end_token.value_or(0)));
    }
    for (const int32_t id : ids) {
      if (source.ids.Contains(id)) continue;
      return BadInput("it has the token ", id, ", but the model's vocab_size is ",
                      source.ids.most + 1);
    }
    count += std::ssize(ids);
    if (store == nullptr) return absl::OkStatus();
    return store->Append({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(ids[0])});
  };
  const std::string field = source.spec.has_field() ? source.spec.field() : "text";
  RETURN_IF_ERROR(Within(text.name, has_lines ? ReadJsonLines(*text.file, field, take)
                                              : ReadPlainText(*text.file, take)));
  return count;
}

// Opens the file of tokens, after writing it if no other rank has.
absl::StatusOr<File> Store(const TextSource& source, const Inputs& inputs, const InputFile& text,
                           const Path& folder) {
  Digester name;
  name.Add(source.spec.SerializeAsString());
  const std::string path = folder / ("tokens-" + name.Finish());
  ASSIGN_OR_RETURN(const File lock, File::Open(path + ".lock", O_RDWR | O_CREAT));
  RETURN_IF_ERROR(lock.WaitForLock(File::Lock::kExclusive));
  if (!std::filesystem::exists(path)) {
    ASSIGN_OR_RETURN(AtomicFile store, AtomicFile::Create(path));
    RETURN_IF_ERROR(Tokenise(source, inputs, text, TextWork::kStore, &store).status());
    RETURN_IF_ERROR(store.Commit());
  }
  return File::OpenToRead(path);
}

}  // namespace

absl::StatusOr<Array> TokensOfText(const TextSource& source, const Inputs& inputs,
                                   const TextWork& work) {
  ASSIGN_OR_RETURN(const InputFile text, inputs.Open(source.spec.text()));
  if (absl::EndsWithIgnoreCase(text.name, ".json")) {
    return BadInput(text.name, " could be read either way; name it *.jsonl if each line is a JSON ",
                    "object, or *.txt to train on it as it stands");
  }
  Array tokens = {.input = {text.name, nullptr}, .stored = {.dtype = "I32", .shape = {0}}};
  if (work.kind != TextWork::kStore) {
    ASSIGN_OR_RETURN(tokens.stored.shape[0], Tokenise(source, inputs, text, work.kind, nullptr));
    return tokens;
  }
  ASSIGN_OR_RETURN(File file, Store(source, inputs, text, work.folder));
  ASSIGN_OR_RETURN(const int64_t bytes, file.Size());
  tokens.stored.shape[0] = bytes / ElementBytes(tokens.stored.dtype);
  tokens.input.file = std::make_shared<const File>(std::move(file));
  return tokens;
}

}  // namespace lockstep

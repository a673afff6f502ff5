#include "worker/engine/data/text_tokens.h"

#include <fcntl.h>

#include <algorithm>

#include "absl/strings/match.h"
#include "common/io/digest.h"
#include "common/spec/local_file.h"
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
                    " has no tokenizer.json; save the tokenizer there, or give `tokenizer: bytes`, "
                    "or give the file as data.dataset");
  }
  const auto read = [&](const std::string& name) -> absl::StatusOr<Json> {
    if (!inputs.Has(source.model_folder, name)) return Json::object();
    ASSIGN_OR_RETURN(const InputFile file, inputs.Open(source.model_folder, name));
    return file.ReadJson();
  };
  ASSIGN_OR_RETURN(Tokenizer tokenizer, ReadTokenizerFolder(source.model_folder, read));
  return tokenizer;
}

// Returns the number of tokens, and passes their bytes to `sink`.
absl::StatusOr<int64_t> Tokenise(const TextSource& source, const Inputs& inputs,
                                 TextWork::Kind kind, ByteSink sink) {
  ASSIGN_OR_RETURN(const InputFile text, inputs.Open(source.spec.text()));
  if (absl::EndsWithIgnoreCase(text.name, ".json")) {
    return BadInput(text.name, " could be read either way; name it *.jsonl if each line is a JSON ",
                    "object, or *.txt to train on it as it stands");
  }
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
    return sink({reinterpret_cast<const char*>(ids.data()), ids.size() * sizeof(ids[0])});
  };
  const std::string field = source.spec.has_field() ? source.spec.field() : "text";
  RETURN_IF_ERROR(Within(text.name, has_lines ? ReadJsonLines(*text.file, field, take)
                                              : ReadPlainText(*text.file, take)));
  return count;
}

}  // namespace

absl::StatusOr<Array> TokensOfText(const TextSource& source, const Inputs& inputs,
                                   const TextWork& work) {
  Array tokens = {.input = {source.spec.text(), nullptr}, .stored = {.dtype = "I32", .shape = {0}}};
  if (work.kind != TextWork::kRead) {
    const auto drop = [](std::string_view) { return absl::OkStatus(); };
    ASSIGN_OR_RETURN(tokens.stored.shape[0], Tokenise(source, inputs, work.kind, drop));
    return tokens;
  }
  ASSIGN_OR_RETURN(const InputFile stored,
                   inputs.Open(source.spec.text(), TokensMember(source.spec)));
  ASSIGN_OR_RETURN(const int64_t bytes, stored.file->Size());
  tokens.stored.shape[0] = bytes / ElementBytes(tokens.stored.dtype);
  tokens.input.file = stored.file;
  return tokens;
}

absl::StatusOr<std::string> StoreTokens(const TextSource& source, const Inputs& inputs,
                                        const Path& output) {
  ASSIGN_OR_RETURN(const File file, File::Open(output, O_WRONLY | O_CREAT | O_TRUNC));
  Digester digester;
  int64_t size = 0;
  const auto append = [&](std::string_view bytes) {
    digester.Add(bytes);
    return file.WriteAt(std::exchange(size, size + std::ssize(bytes)), bytes);
  };
  RETURN_IF_ERROR(Tokenise(source, inputs, TextWork::kCount, append).status());
  return digester.Finish();
}

}  // namespace lockstep

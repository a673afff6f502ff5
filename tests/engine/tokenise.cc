// Encodes documents with the tokenizer of a folder: `tokenise FOLDER PASSAGE_BYTES`. Each line of
// the input is a document as a JSON string, and each line of the output has its ids as a JSON list.
// The tokenizer gets each document in passages of about PASSAGE_BYTES.
#include <algorithm>
#include <iostream>
#include <string>

#include "common/io/file.h"
#include "common/status.h"
#include "worker/engine/text/characters.h"
#include "worker/engine/text/tokenizer_folder.h"

namespace lockstep {
namespace {

absl::Status Tokenise(const Path& folder, size_t passage_bytes) {
  const auto read = [&](const std::string& name) -> absl::StatusOr<Json> {
    if (!Exists(folder / name)) return Json::object();
    ASSIGN_OR_RETURN(const std::string text, ReadFile(folder / name, 1 << 30));
    return Within(name, ParseJsonObject(text));
  };
  ASSIGN_OR_RETURN(Tokenizer tokenizer, ReadTokenizerFolder(folder, read));
  for (std::string line; std::getline(std::cin, line);) {
    const std::string document = Json::parse(line);
    std::string_view rest = document;
    TokenIds ids;
    do {
      size_t size = 0;
      while (size < std::min(passage_bytes, rest.size())) size += CharacterAt(rest, size).size();
      RETURN_IF_ERROR(tokenizer.Encode(rest.substr(0, size), size == rest.size(), ids));
      rest.remove_prefix(size);
    } while (!rest.empty());
    std::cout << Json(ids) << '\n';
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  if (argc != 3) return 2;
  const absl::Status status = lockstep::Tokenise(argv[1], std::stoul(argv[2]));
  std::cerr << status.message();
  return status.ok() ? 0 : 2;
}

// Streams the documents of a text file, in memory that does not grow with it.
#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/io/file.h"

namespace lockstep {

// Takes the next part of a document, as whole UTF-8 characters.
using PassageSink = absl::FunctionRef<absl::Status(std::string_view text, bool ends_document)>;

// The file is one document. A byte-order mark is dropped, and CRLF and CR become LF.
absl::Status ReadPlainText(const File& file, PassageSink sink);

// Each line that is not blank is a JSON object, with a document under the key `field`.
absl::Status ReadJsonLines(const File& file, const std::string& field, PassageSink sink);

}  // namespace lockstep

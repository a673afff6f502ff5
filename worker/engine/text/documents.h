// Streams the documents of a text file, in an amount of memory that does not grow with the file.
#pragma once

#include <string>
#include <string_view>

#include "absl/functional/function_ref.h"
#include "absl/status/status.h"
#include "common/io/file.h"

namespace lockstep {

// Receives the next passage of a document. A passage never ends within a UTF-8 character.
using PassageSink = absl::FunctionRef<absl::Status(std::string_view text, bool ends_document)>;

// Reads the file as one document. A byte-order mark is dropped, and CRLF and CR become LF. If the
// file is not UTF-8 or has a zero byte, InvalidArgument names the line.
absl::Status ReadPlainText(const Readable& file, PassageSink sink);

// Reads a JSON Lines file. Each line that is not blank must be a JSON object with a document under
// the key `field`. Each document comes as one passage, and errors name the line.
absl::Status ReadJsonLines(const Readable& file, const std::string& field, PassageSink sink);

}  // namespace lockstep

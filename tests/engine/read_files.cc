// Gives each named file to the reader for its extension, and prints "read" or "refused" for it. A
// reader that crashes, hangs or throws fails the test that runs this.
#include <fstream>
#include <iostream>

#include "common/status.h"
#include "worker/engine/archive/import.h"
#include "worker/engine/data/decode.h"
#include "worker/engine/files/array.h"
#include "worker/engine/files/npy.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/passes/passes.h"

namespace lockstep {
namespace {

absl::Status ReadArchive(const std::shared_ptr<const Readable>& file) {
  ASSIGN_OR_RETURN(Model model, ImportArchive(file, at::kFloat));
  RETURN_IF_ERROR(RunPasses(model));
  const Flow flow(model.graph);
  for (size_t i = 0; i < model.initial.size(); ++i) {
    const int64_t elements = model.graph.state[i].elements();
    if (elements > 0)
      RETURN_IF_ERROR(std::get<ElementReader>(model.initial[i])(elements - 1, 1).status());
  }
  return absl::OkStatus();
}

// Prints the image's losses, and writes its pixels beside it as a .ppm file.
absl::Status DecodeToPpm(const Path& path) {
  ASSIGN_OR_RETURN(const std::string bytes, ReadFile(path, 1 << 30));
  ASSIGN_OR_RETURN(const DecodedImage image, DecodeImage(bytes));
  std::cout << (image.losses.is_damaged ? " damaged" : "")
            << (image.losses.is_clipped ? " clipped" : "")
            << (image.losses.is_animated ? " animated" : "");
  const at::Tensor rows = image.pixels.permute({1, 2, 0}).contiguous();
  std::ofstream(Path(path).replace_extension(".ppm"), std::ios::binary)
      << "P6 " << rows.size(1) << " " << rows.size(0) << " 255\n"
      << std::string_view(static_cast<const char*>(rows.const_data_ptr()), rows.nbytes());
  return absl::OkStatus();
}

absl::Status Read(const Path& path) {
  if (path.extension() == ".image") return DecodeToPpm(path);
  Inputs inputs;
  inputs.Add("file", "", path);
  ASSIGN_OR_RETURN(const InputFile input, inputs.Open("file"));
  if (path.extension() == ".pt2") return ReadArchive(input.file);
  std::map<std::string, Array> arrays;
  if (path.extension() == ".npy") {
    arrays[""].input = input;
    ASSIGN_OR_RETURN(arrays[""].stored, ReadNpyHeader(*input.file));
  } else {
    ASSIGN_OR_RETURN(arrays, OpenSafetensors(input));
  }
  // A header that was accepted must lie within the file.
  for (const auto& [name, array] : arrays) {
    const absl::Status read = array.Read(0, array.stored.elements()).status();
    if (absl::IsDataLoss(read)) throw std::logic_error(read.ToString());
  }
  return absl::OkStatus();
}

}  // namespace
}  // namespace lockstep

int main(int argc, char** argv) {
  for (const char* path : std::span(argv + 1, argc - 1)) {
    std::cout << path << std::flush;
    std::cout << (lockstep::Read(path).ok() ? " read\n" : " refused\n");
  }
}

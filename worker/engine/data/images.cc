#include "worker/engine/data/images.h"

#include <ATen/ops/stack.h>

#include <algorithm>
#include <array>
#include <atomic>
#include <map>
#include <thread>

#include "common/status.h"
#include "common/text.h"
#include "worker/engine/data/augment.h"

namespace lockstep {
namespace {

constexpr auto kLossWarnings = std::to_array<std::pair<bool ImageLosses::*, std::string_view>>(
    {{&ImageLosses::is_damaged,
      "damaged data gives wrong pixels, as in Pillow; replace or remove the files"},
     {&ImageLosses::is_clipped,
      "16-bit grey values above 255 become white, as in Pillow; convert the files to 8 bits"},
     {&ImageLosses::is_animated, "only the first frame of an animation is used"}});

// A program that uses the API packs the images itself, and may have misplaced some.
absl::Status CheckPackLayout(const Zip& zip) {
  std::vector<std::string> misplaced = zip.NamesOutsideTopFolder();
  std::vector<std::string> names = zip.Names();
  std::ranges::sort(names);
  for (size_t i = 0; i < names.size(); ++i) {
    const bool is_repeated = i > 0 && names[i] == names[i - 1];
    if (names[i].find('/') == std::string::npos || names[i].ends_with('/') || is_repeated)
      misplaced.push_back(zip.top_folder() + names[i]);
  }
  if (misplaced.empty()) return absl::OkStatus();
  return BadInput(
      "each entry of the zip file must be a file images/CLASS/NAME that occurs once, and these are "
      "not: ",
      BoundedList(misplaced));
}

}  // namespace

absl::StatusOr<std::shared_ptr<const Images>> Images::Open(const v1::Data& spec,
                                                           const Inputs& inputs,
                                                           const std::vector<std::string>& labels) {
  const auto images = std::make_shared<Images>();
  images->spec_ = spec;
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.images()));
  ASSIGN_OR_RETURN(images->zip_, Within(file.name, Zip::Open(file.file, "a Lockstep client")));
  RETURN_IF_ERROR(Within(file.name, CheckPackLayout(images->zip_)));
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& name : images->zip_.Names())
    entries.emplace_back(name.substr(0, name.find('/')), name);
  if (entries.empty()) return BadInput(file.name, " has no images");
  std::ranges::sort(entries);
  std::vector<std::string>& classes = images->classes_ = labels;
  std::map<std::string, int64_t> numbers;
  for (int64_t number = 0; number < std::ssize(labels); ++number) numbers[labels[number]] = number;
  for (const auto& [folder, name] : entries) {
    const auto [number, is_new] = numbers.try_emplace(folder, std::ssize(classes));
    if (is_new && !labels.empty())
      return BadInput("it has the class ", folder, ", but the model's are ", BoundedList(labels));
    if (is_new) classes.push_back(folder);
    images->names_.push_back(name);
    images->labels_.push_back(number->second);
  }
  return images;
}

std::string Images::PathOf(int64_t index) const { return Path(spec_.images()) / names_[index]; }

absl::Status Images::Refusal(int64_t index, const absl::Status& cause) const {
  return BadInput("the image ", PathOf(index), ": ", cause.message(), "; replace or remove it");
}

absl::StatusOr<DecodedImage> Images::Decode(int64_t index) const {
  std::unique_lock lock(zip_mutex_);
  ASSIGN_OR_RETURN(const std::string bytes, zip_.ReadAll(names_[index]));
  lock.unlock();
  return DecodeImage(bytes);
}

absl::Status Images::Verify(std::vector<std::string>& warnings) const {
  std::atomic<int64_t> next = 0;
  std::vector<absl::Status> results(size());
  std::vector<ImageLosses> losses(size());
  std::vector<std::jthread> threads(std::max(1U, std::thread::hardware_concurrency()));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t index = next++; index < size(); index = next++) {
        const absl::StatusOr<DecodedImage> image = Decode(index);
        results[index] = image.status();
        if (image.ok()) losses[index] = image->losses;
      }
    });
  }
  threads.clear();

  for (const auto& [loss, words] : kLossWarnings) {
    std::vector<std::string> names;
    for (int64_t index = 0; index < size(); ++index) {
      if (losses[index].*loss) names.push_back(names_[index]);
    }
    if (names.empty()) continue;
    warnings.push_back(absl::StrCat(path(), ": ", words, " (", Counted(std::ssize(names), "image"),
                                    ": ", BoundedList(names), ")"));
  }

  std::vector<std::string> faults;
  absl::Status last;
  for (int64_t index = 0; index < size(); ++index) {
    if (results[index].ok()) continue;
    faults.push_back(absl::StrCat(PathOf(index), ": ", results[index].message()));
    last = Refusal(index, results[index]);
  }
  if (faults.size() <= 1) return last;
  constexpr size_t kMaxListBytes = 2000;
  return BadInput(faults.size(), " of the ", size(),
                  " images cannot be decoded; replace or remove them:\n  ",
                  BoundedList(faults, "\n  ", kMaxListBytes));
}

absl::StatusOr<std::vector<at::Tensor>> Images::Crops(int64_t index, RandomKey key) const {
  const absl::StatusOr<DecodedImage> image = Decode(index);
  if (!image.ok()) return Refusal(index, image.status());
  std::vector<at::Tensor> groups;
  int number = 0;
  for (const v1::Data::Crop& crop : spec_.crops()) {
    std::vector<at::Tensor> views(crop.count());
    for (at::Tensor& view : views) view = MakeCrop(image->pixels, spec_, crop, key, number++);
    groups.push_back(at::stack(views));
  }
  return groups;
}

}  // namespace lockstep

#include "worker/engine/data/images.h"

#include <ATen/ops/stack.h>

#include <atomic>
#include <thread>

#include "common/status.h"
#include "worker/engine/data/augment.h"
#include "worker/engine/data/decode.h"

namespace lockstep {

absl::StatusOr<std::shared_ptr<const Images>> Images::Open(const v1::Data& spec,
                                                           const Inputs& inputs) {
  const auto images = std::make_shared<Images>();
  images->spec_ = spec;
  ASSIGN_OR_RETURN(const InputFile file, inputs.Open(spec.images()));
  ASSIGN_OR_RETURN(images->zip_, Within(file.name, Zip::Open(*file.file, "a Lockstep client")));
  std::vector<std::pair<std::string, std::string>> entries;
  for (const std::string& name : images->zip_.Names())
    entries.emplace_back(name.substr(0, name.find('/')), name);
  if (entries.empty()) return BadInput(file.name, " has no images");
  std::ranges::sort(entries);
  for (const auto& [folder, name] : entries) {
    if (images->classes_.empty() || images->classes_.back() != folder)
      images->classes_.push_back(folder);
    images->names_.push_back(name);
    images->labels_.push_back(std::ssize(images->classes_) - 1);
  }
  return images;
}

absl::StatusOr<at::Tensor> Images::Decode(int64_t index) const {
  const std::string name =
      absl::StrCat("the image ", (Path(spec_.images()) / names_[index]).string());
  std::unique_lock lock(zip_mutex_);
  ASSIGN_OR_RETURN(const std::string bytes, Within(name, zip_.ReadAll(names_[index])));
  lock.unlock();
  absl::StatusOr<at::Tensor> image = DecodeImage(bytes);
  if (!image.ok()) return BadInput(name, ": ", image.status().message(), "; replace or remove it");
  return image;
}

absl::Status Images::Verify() const {
  std::atomic<int64_t> next = 0;
  std::vector<absl::Status> results(size());
  std::vector<std::jthread> threads(std::max(1U, std::thread::hardware_concurrency()));
  for (std::jthread& thread : threads) {
    thread = std::jthread([&] {
      for (int64_t index = next++; index < size(); index = next++) {
        results[index] = Decode(index).status();
        if (!results[index].ok()) next = size();
      }
    });
  }
  threads.clear();
  for (const absl::Status& result : results) RETURN_IF_ERROR(result);
  return absl::OkStatus();
}

absl::StatusOr<std::vector<at::Tensor>> Images::Crops(int64_t index, RandomKey key) const {
  ASSIGN_OR_RETURN(const at::Tensor image, Decode(index));
  std::vector<at::Tensor> groups;
  int number = 0;
  for (const v1::Data::Crop& crop : spec_.crops()) {
    std::vector<at::Tensor> views(crop.count());
    for (at::Tensor& view : views) view = MakeCrop(image, spec_, crop, key, number++);
    groups.push_back(at::stack(views));
  }
  return groups;
}

}  // namespace lockstep

#pragma once

#include <ATen/core/Tensor.h>

#include <memory>
#include <mutex>
#include <string>
#include <vector>

#include "lockstep/v1/job_spec.pb.h"
#include "worker/engine/data/decode.h"
#include "worker/engine/files/inputs.h"
#include "worker/engine/files/zip.h"
#include "worker/engine/kernels/formulas.h"

namespace lockstep {

// The images of `data.images`, sorted by class and then by name. Thread-safe.
class Images {
 public:
  // The classes are the model's `labels` if it has any, and else the names of the folders.
  static absl::StatusOr<std::shared_ptr<const Images>> Open(
      const v1::Data& spec, const Inputs& inputs, const std::vector<std::string>& labels = {});

  const std::string& path() const { return spec_.images(); }
  int64_t size() const { return std::ssize(names_); }
  const std::vector<std::string>& classes() const { return classes_; }
  int64_t ClassOf(int64_t index) const { return labels_[index]; }

  // Decodes every image, using all cores. The error lists those that cannot be decoded. Each kind
  // of ImageLosses that occurs adds a line to `warnings`.
  absl::Status Verify(std::vector<std::string>& warnings) const;

  // Decodes an image and makes its crops. For each entry of the spec's `crops`, the result has a
  // tensor of count × 3 × size × size.
  absl::StatusOr<std::vector<at::Tensor>> Crops(int64_t index, RandomKey key) const;

 private:
  // The error does not name the image.
  absl::StatusOr<DecodedImage> Decode(int64_t index) const;
  std::string PathOf(int64_t index) const;
  absl::Status Refusal(int64_t index, const absl::Status& cause) const;

  v1::Data spec_;
  mutable std::mutex zip_mutex_;
  Zip zip_;
  std::vector<std::string> names_;
  std::vector<int64_t> labels_;
  std::vector<std::string> classes_;
};

}  // namespace lockstep

#pragma once

#include <map>
#include <string>
#include <string_view>
#include <variant>
#include <vector>

#include "absl/status/statusor.h"
#include "client/export/checkpoint_reader.h"

namespace lockstep {

// Adds a checkpoint's adapter to the weights of its layers as they stream by. The adapter waits in
// a scratch file, and only one layer's matrices are in memory.
//
// An element becomes weight + scale × (0 + b₁a₁ + b₂a₂ + ...). Each product and each sum is rounded
// to the weight's dtype, in that order, so the result is the same on every machine.
// python/lockstep/_weights/merger.py does the same.
class Merger {
 public:
  // Downloads the adapter to `folder`. The reader's checkpoint must outlive the result.
  static absl::StatusOr<Merger> Create(CheckpointReader& reader, const Path& folder);

  bool Changes(const std::string& weight) const { return layers_.contains(weight); }

  // Returns the merged values of `bytes`, which are the elements of `weight` from `first` on.
  absl::StatusOr<std::string> Merge(const v1::Checkpoint::Tensor& weight, int64_t first,
                                    std::string_view bytes);

 private:
  // The update of a weight is scale × left right, whichever way round the weight is stored.
  template <typename Real>
  struct Factors {
    std::vector<Real> left;
    std::vector<Real> right;
  };

  explicit Merger(AtomicFile scratch) : scratch_(std::move(scratch)) {}

  template <typename Real>
  absl::StatusOr<std::vector<Real>> ReadMatrix(const std::string& name, bool transposes) const;
  template <typename Real>
  absl::StatusOr<std::string> MergeAs(const v1::Checkpoint::Tensor& weight, int64_t first,
                                      std::string_view bytes);

  AtomicFile scratch_;
  double scale_ = 0;
  // The layers by the names of their weights, and the places of their matrices in `scratch_`.
  std::map<std::string, const v1::Checkpoint::Adapter::Layer*> layers_;
  StoredTensors matrices_;
  // The weight whose factors are in memory.
  std::string current_;
  std::variant<Factors<float>, Factors<double>> factors_;
};

}  // namespace lockstep

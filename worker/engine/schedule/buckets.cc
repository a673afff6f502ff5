#include "worker/engine/schedule/buckets.h"

#include <map>
#include <utility>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

std::vector<Bucket> MakeBuckets(std::span<const ParameterUse> parameters, int ranks) {
  std::vector<Bucket> buckets;
  std::map<std::pair<std::vector<int>, bool>, size_t> index;
  for (const ParameterUse& use : parameters) {
    const auto [entry, is_new] = index.try_emplace({use.units, use.trainable}, buckets.size());
    if (is_new) buckets.push_back({.members = {}, .units = use.units, .trainable = use.trainable});
    Bucket& bucket = buckets[entry->second];
    bucket.members.push_back({use.parameter, bucket.elements, use.elements});
    bucket.elements += RoundUp(use.elements, kBlock);
  }
  for (Bucket& bucket : buckets) bucket.elements = RoundUp(bucket.elements, ranks * kBlock);
  return buckets;
}

}  // namespace lockstep

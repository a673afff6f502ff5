#include "worker/engine/schedule/buckets.h"

#include <map>
#include <utility>

#include "worker/engine/kernels/formulas.h"

namespace lockstep {
namespace {

int64_t RoundUp(int64_t value, int64_t unit) { return (value + unit - 1) / unit * unit; }

}  // namespace

std::vector<Bucket> MakeBuckets(std::span<const ParameterUse> parameters, int ranks,
                                int64_t capacity) {
  std::vector<Bucket> buckets;
  std::map<Usage, size_t> open;
  for (const ParameterUse& use : parameters) {
    if (!open.contains(use.usage) || use.usage.is_stack ||
        buckets[open[use.usage]].elements + use.elements > capacity) {
      open[use.usage] = buckets.size();
      buckets.push_back({use.usage});
    }
    Bucket& bucket = buckets[open[use.usage]];
    bucket.members.push_back({use.parameter, bucket.elements, use.elements});
    bucket.elements += RoundUp(use.elements, kBlock);
  }
  for (Bucket& bucket : buckets) bucket.elements = RoundUp(bucket.elements, ranks * kBlock);
  return buckets;
}

}  // namespace lockstep

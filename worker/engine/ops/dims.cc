#include "worker/engine/ops/dims.h"

#include <algorithm>

namespace lockstep {

std::set<int64_t> NamedDims(const Node& node, int64_t dims) {
  std::set<int64_t> named;
  for (const char* name : {"dim", "dims", "dimension", "dim1", "dim2"}) {
    for (const int64_t dim :
         ConstantInts(FindArgument(node, name)).value_or(std::vector<int64_t>()))
      named.insert(WrappedDim(dim, dims));
  }
  if (!named.empty()) return named;
  for (int64_t dim = 0; dim < dims; ++dim) named.insert(dim);
  return named;
}

std::set<int64_t> NormalisedDims(const Node& node, int64_t dims) {
  int64_t count = 1;
  if (const Argument* shape = FindArgument(node, "normalized_shape")) {
    count = shape->kind == Argument::kList ? std::ssize(shape->items)
                                           : std::ssize(ConstantInts(shape).value());
  }
  std::set<int64_t> last;
  for (int64_t dim = dims - count; dim < dims; ++dim) last.insert(dim);
  return last;
}

int64_t PermutedDim(const Node& node, int64_t dims, int64_t dim) {
  const auto listed = [&](size_t argument) {
    std::vector<int64_t> list = ConstantInts(&node.arguments.at(argument)).value();
    for (int64_t& item : list) item = WrappedDim(item, dims);
    return list;
  };
  const auto swapped = [&](int64_t one, int64_t other) {
    return dim == one ? other : dim == other ? one : dim;
  };
  const std::string_view name = BaseName(node);
  if (name == "t" || name == "numpy_T") return dims - 1 - dim;
  if (name == "mT") return swapped(dims - 2, dims - 1);
  const std::vector<int64_t> sources = listed(1);
  const int64_t index = std::ranges::find(sources, dim) - sources.begin();
  if (name == "permute") return index;
  const std::vector<int64_t> targets = listed(2);
  if (!name.starts_with("move")) return swapped(sources.at(0), targets.at(0));
  if (index < std::ssize(sources)) return targets.at(index);
  // The dims that are not moved keep their order, in the places that are left.
  int64_t before = dim - std::ranges::count_if(sources, [&](int64_t moved) { return moved < dim; });
  int64_t place = 0;
  while (std::ranges::count(targets, place) > 0 || before-- > 0) ++place;
  return place;
}

}  // namespace lockstep

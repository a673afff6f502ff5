#include "worker/engine/ops/operators.h"

#include <ATen/ops/empty.h>
#include <c10/core/AutogradState.h>
#include <c10/util/accumulate.h>
#include <torch/csrc/autograd/autograd.h>
#include <torch/library.h>

#include <map>

#include "worker/engine/kernels/kernels.h"
#include "worker/engine/mesh/random.h"

namespace lockstep {
namespace {

// The fields at the start of a `place`. Those of its sharded dims follow.
enum PlaceField : uint8_t {
  kSeedField,
  kCounterField,
  kFirstRowField,
  kRowsField,
  kRowDimField,
  kRepeatsField,
  kBatchRowsField,
  kPlaceFields,
};
// The fields of a sharded dim. In place of the number of parts, a cut of tokens has the negated
// length of the slice in each part.
constexpr size_t kCutFields = 4;

// The arguments with which FillRandom draws a micro-batch's slice of a random tensor.
struct RandomSlice {
  RandomKey key;
  int64_t start;
  std::vector<Stripe> stripes;
};

RandomSlice SliceAt(std::vector<int64_t> shape, bool by_channel, at::IntArrayRef place) {
  // Each sharded dim, from the innermost on, maps the elements into a tensor that is whole there.
  std::map<int64_t, at::IntArrayRef, std::greater<>> cuts;
  for (size_t at = kPlaceFields; at < place.size(); at += kCutFields) {
    if (!by_channel || place[at] < 2) cuts[place[at]] = place.slice(at + 1, kCutFields - 1);
  }
  std::vector<Stripe> stripes;
  for (const auto& [dim, cut] : cuts) {
    const int64_t inner = c10::multiply_integers(shape.begin() + dim + 1, shape.end());
    const int64_t parts = cut[0] < 0 ? shape[dim] / -cut[0] : cut[0];
    stripes.push_back({cut[1] * inner, cut[2] * inner, shape[dim] / parts * inner});
    shape[dim] = parts * cut[1];
  }
  const RandomKey key = {static_cast<uint64_t>(place.at(kSeedField)),
                         static_cast<uint64_t>(place.at(kCounterField))};
  const int64_t elements = c10::multiply_integers(shape);
  const int64_t rows = place.at(kRowsField);
  const int64_t row_dim = place.at(kRowDimField);
  // A tensor that the rows do not divide has no batch dim, so all micro-batches draw the same.
  const bool has_rows = row_dim >= 0 && !(by_channel && row_dim >= 2) && elements % rows == 0;
  int64_t start = 0;
  if (has_rows && elements > 0) {
    const int64_t passes =
        c10::multiply_integers(shape.begin(), shape.begin() + row_dim) * place.at(kRepeatsField);
    // The kernel takes two stripes at most. With none left, the rows count as outermost.
    if (passes == 1 || stripes.size() == 2) {
      start = elements / rows * place.at(kFirstRowField);
    } else {
      const int64_t row = elements / passes / rows;
      stripes.push_back(
          {row * place.at(kBatchRowsField), row * place.at(kFirstRowField), row * rows});
    }
  }
  return {key, start, stripes};
}

// With `by_channel`, only dims 0 and 1 of `like` get values of their own.
at::Tensor DrawLike(const at::Tensor& like, bool by_channel, Distribution of,
                    at::IntArrayRef place) {
  std::vector<int64_t> shape = like.sizes().vec();
  for (size_t dim = 2; by_channel && dim < shape.size(); ++dim) shape[dim] = 1;
  at::Tensor drawn = at::empty(shape, like.options());
  const RandomSlice slice = SliceAt(shape, by_channel, place);
  FillRandom(drawn.view(-1), slice.start, slice.key, of, slice.stripes);
  return drawn;
}

at::Tensor& FillRandomInPlace(at::Tensor& self, int64_t kind, double a, double b,
                              at::IntArrayRef place) {
  return self.copy_(DrawLike(self, false, {static_cast<Distribution::Kind>(kind), a, b}, place));
}

}  // namespace

at::Tensor Dropout(const at::Tensor& input, double p, bool train, bool by_channel,
                   at::IntArrayRef place) {
  const Distribution factors = DropoutFactors(p);
  return !train || p == 0 ? input : input.mul(DrawLike(input, by_channel, factors, place));
}

RandomRows RandomRowsAt(at::IntArrayRef shape, at::IntArrayRef place) {
  const RandomSlice slice = SliceAt(shape.vec(), /*by_channel=*/false, place);
  std::vector<int64_t> of_rows = shape.vec();
  of_rows.back() = 1;
  const at::Tensor indices = at::empty(of_rows, at::kLong);
  int64_t first = 0;
  for (int64_t& index : std::span(indices.data_ptr<int64_t>(), indices.numel())) {
    index = std::exchange(first, first + shape.back());
    for (const Stripe& stripe : slice.stripes) index = stripe.InTensor(index);
    index += slice.start;
  }
  return {slice.key, indices};
}

std::vector<int64_t> RandomPlace(uint64_t seed, int64_t step, int64_t first_row, int64_t rows,
                                 const std::vector<int64_t>& site) {
  const RandomKey key = RandomStream(seed, step, site.at(0)).key();
  std::vector<int64_t> place = {static_cast<int64_t>(key.seed),
                                static_cast<int64_t>(key.counter),
                                first_row,
                                rows,
                                0,
                                1,
                                rows};
  std::copy(site.begin() + 1, site.end(), std::back_inserter(place));
  return place;
}

void PlaceTokens(const Slices& slices, std::vector<int64_t>& place) {
  for (size_t at = kPlaceFields; at < place.size(); at += kCutFields) {
    if (place[at + 1] != 0) continue;
    const auto slice = static_cast<int>(place[at + 3]);
    place[at + 1] = -slices.TokensOf(slice);
    place[at + 2] = slices.tokens;
    place[at + 3] = PartStart(slices.tokens, slices.count, slice);
  }
}

void PlaceRows(int64_t dim, int64_t repeats, int64_t batch_rows, std::vector<int64_t>& place) {
  place.at(kRowDimField) = dim;
  place.at(kRepeatsField) = repeats;
  place.at(kBatchRowsField) = batch_rows;
}

// These operators are composites of stock ones, so autograd needs nothing more.
TORCH_LIBRARY(lockstep, library) {
  library.def(
      "fill_random_(Tensor(a!) self, int kind, float a, float b, int[] place) -> Tensor(a!)",
      FillRandomInPlace);
  library.def(
      "dropout(Tensor(a) input, float p, bool train, bool by_channel, int[] place) -> Tensor(a)",
      Dropout);
  library.def("watch(Tensor self) -> Tensor",
              [](const at::Tensor& self) { return self.detach().requires_grad_(); });
  library.def("grad(Tensor output, Tensor[] inputs) -> Tensor[]",
              [](const at::Tensor& output, at::TensorList inputs) {
                c10::AutogradState::get_tls_state().set_multithreading_enabled(false);
                return torch::autograd::grad({output}, inputs.vec(), {}, /*retain_graph=*/true,
                                             /*create_graph=*/true);
              });
  library.def("gather_tiles(Tensor block, int group_size, bool by_rows) -> Tensor",
              [](const at::Tensor& block, int64_t, bool) { return block.clone(); });
  // Like that of gather_tiles, this kernel serves a batch that lies in one micro-batch.
  library.def("gather_rows(Tensor block, int dim, int repeats) -> Tensor",
              [](const at::Tensor& block, int64_t, int64_t) {
                return block.clone(at::MemoryFormat::Contiguous);
              });
  library.def("total(Tensor value) -> Tensor",
              [](const at::Tensor& value) { return value.clone(); });
  // This one has no kernel: Call runs the move that the node holds.
  library.def("move(Tensor[] inputs) -> Tensor[]");
}

}  // namespace lockstep

// The operators of the losses that compare a sample's crops. All are composites of stock ones, and
// their tensors have the shape samples × crops × features.

#include <ATen/core/Tensor.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/linalg_vector_norm.h>
#include <ATen/ops/one_hot.h>
#include <torch/library.h>

#include <limits>

namespace lockstep {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

at::Tensor UnitRows(const at::Tensor& x) {
  return x.div(at::linalg_vector_norm(x, 2, -1, /*keepdim=*/true).clamp_min(1e-12));
}

// Returns the mean loss of the micro-batch's `own` rows, which begin at `first_row` of `all`.
at::Tensor Simclr(const at::Tensor& own, const at::Tensor& all, int64_t first_row,
                  double temperature) {
  const at::Tensor logits = own.flatten(0, 1).mm(all.flatten(0, 1).t()).div(temperature);
  const at::Tensor is_self = logits.new_zeros(logits.sizes(), at::kBool);
  is_self.diagonal(2 * first_row).fill_(true);
  const at::Tensor twins = own.select(1, 0).mul(own.select(1, 1)).sum(1).div(temperature);
  return logits.masked_fill(is_self, -kInfinity).logsumexp(1).mean().sub(twins.mean());
}

// Every micro-batch computes the whole batch's loss. Their weights add up to 1, so it counts once.
at::Tensor BarlowTwins(const at::Tensor& all, double lambda, double scale) {
  const at::Tensor centred = all.sub(all.flatten(0, 1).mean(0));
  const at::Tensor z = centred.mul(centred.square().flatten(0, 1).mean(0).add(1e-5).rsqrt());
  const at::Tensor c = z.select(1, 0).t().mm(z.select(1, 1)).div(z.size(0));
  const at::Tensor off_diagonal = c.triu(1).add(c.tril(-1));
  return c.diagonal().sub(1).square().sum().add(off_diagonal.square().sum(), lambda).mul(scale);
}

at::Tensor WithQueue(const at::Tensor& fresh, const at::Tensor& queue, int64_t step,
                     int64_t start) {
  return step > start ? at::cat({fresh, queue}) : fresh.clone();
}

at::Tensor& PushQueue(at::Tensor& queue, const at::Tensor& fresh, int64_t step, int64_t start) {
  return step > start ? queue.copy_(at::cat({fresh, queue}).narrow(0, 0, queue.size(0))) : queue;
}

// Returns each prototype's sum over the micro-batch's rows, followed by the number of rows.
at::Tensor SinkhornSums(const at::Tensor& q) {
  return at::cat({q.sum(0, /*keepdim=*/true), q.new_full({1, q.size(1), 1}, q.size(0))}, 2);
}

// Evens out the prototypes by the `sums` of all micro-batches, and then the samples.
at::Tensor SinkhornStep(at::Tensor q, const at::Tensor& sums, bool is_first) {
  const int64_t prototypes = q.size(2);
  const at::Tensor total = sums.sum(0);
  const at::Tensor rows = total.narrow(1, prototypes, 1);
  at::Tensor u = total.narrow(1, 0, prototypes);
  if (is_first) {
    const at::Tensor whole = u.sum(1, /*keepdim=*/true);
    q = q.div(whole);
    u = u.div(whole);
  }
  const at::Tensor floor = u.eq(0).any(1, /*keepdim=*/true).type_as(u).mul(1e-12);
  at::Tensor factors = u.add(floor.mul(rows)).mul(prototypes).reciprocal();
  factors = factors.minimum(factors.masked_fill(factors.isinf(), 0).amax(1, /*keepdim=*/true));
  q = q.add(floor).mul(factors);
  return q.div(q.sum(2, /*keepdim=*/true).mul(rows));
}

// Returns the codes of the micro-batch's own samples, which lie before the queue's in `q`.
at::Tensor SinkhornCodes(const at::Tensor& q, const at::Tensor& fresh, int64_t step,
                         int64_t hard_steps) {
  const at::Tensor own = q.narrow(0, 0, fresh.size(0));
  if (step <= hard_steps) return at::one_hot(own.argmax(2), q.size(2)).type_as(q);
  return own.div(own.sum(2, /*keepdim=*/true));
}

at::Tensor Swav(const at::Tensor& scores, const at::Tensor& codes, at::IntArrayRef assigning,
                double temperature) {
  // Entry (a, v) is the mean log-likelihood of the codes of assignment a under crop v.
  const at::Tensor likelihoods =
      codes.bmm(scores.div(temperature).log_softmax(2).transpose(1, 2)).mean(0);
  const at::Tensor weights = likelihoods.new_ones(likelihoods.sizes());
  for (int64_t a = 0; a < std::ssize(assigning); ++a) weights[a][assigning[a]].zero_();
  return likelihoods.mul(weights).sum().div(std::ssize(assigning) * (1 - scores.size(1)));
}

TORCH_LIBRARY_FRAGMENT(lockstep, library) {
  library.def("unit_rows(Tensor x) -> Tensor", UnitRows);
  library.def("simclr(Tensor own, Tensor all, int first_row, float temperature) -> Tensor", Simclr);
  library.def("barlow_twins(Tensor all, float off_diagonal, float scale) -> Tensor", BarlowTwins);
  library.def("with_queue(Tensor fresh, Tensor queue, int step, int start) -> Tensor", WithQueue);
  library.def("push_queue_(Tensor(a!) queue, Tensor fresh, int step, int start) -> Tensor(a!)",
              PushQueue);
  library.def("sinkhorn_sums(Tensor q) -> Tensor", SinkhornSums);
  library.def("sinkhorn_step(Tensor q, Tensor sums, bool is_first) -> Tensor", SinkhornStep);
  library.def("sinkhorn_codes(Tensor q, Tensor fresh, int step, int hard_steps) -> Tensor",
              SinkhornCodes);
  library.def("swav(Tensor scores, Tensor codes, int[] assigning, float temperature) -> Tensor",
              Swav);
}

}  // namespace

}  // namespace lockstep

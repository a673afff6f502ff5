#include "worker/engine/observe/observer.h"

#include <ATen/ops/zeros.h>

#include <bit>
#include <cmath>
#include <utility>

#include "common/formats/manifest.h"
#include "worker/engine/kernels/kernels.h"

namespace lockstep {
namespace {

std::vector<Share> SharesOf(const std::vector<Subject>& subjects) {
  std::vector<Share> shares;
  shares.reserve(subjects.size());
  for (const Subject& subject : subjects) shares.push_back(subject.share);
  return shares;
}

}  // namespace

void Observer::Add(v1::Phase phase, const std::vector<Subject>& subjects, bool sketches) {
  const std::vector<Share> shares = SharesOf(subjects);
  const Measurements results = Measure(mesh_, shares);
  v1::Observation::RankFingerprints& by_rank = *current_.add_by_rank();
  by_rank.set_phase(phase);
  by_rank.mutable_fingerprints()->Assign(results.by_rank.begin(), results.by_rank.end());
  const at::Tensor sums = sketches ? Sketches(mesh_, shares) : at::Tensor();
  for (size_t i = 0; i < subjects.size(); ++i) {
    Record(phase, subjects[i].name, results.tensors[i]);
    if (!sketches) continue;
    const double* row = sums.const_data_ptr<double>() + i * kSketchSize;
    current_.mutable_sketches()->rbegin()->mutable_sums()->Assign(row, row + kSketchSize);
  }
}

void Observer::Add(v1::Phase phase, const std::string& name, double number) {
  Record(phase, name, {std::bit_cast<uint64_t>(number), std::abs(number)});
}

void Observer::AddRouting(const std::string& module, uint64_t fingerprint) {
  v1::Observation::Routing& routing = *current_.add_routings();
  routing.set_module(module);
  routing.set_fingerprint(fingerprint);
}

void Observer::Record(v1::Phase phase, const std::string& name, Measurement measurement) {
  v1::Observation::Subject& subject = *current_.add_subjects();
  subject.set_phase(phase);
  subject.set_tensor(name);
  current_.add_fingerprints(measurement.fingerprint);
  current_.add_norms(measurement.norm);
  current_.add_sketches();
}

v1::Observation Observer::EndStep(int step) {
  v1::Observation observation = std::exchange(current_, {});
  observation.set_step(step);
  const auto is_empty = [](const auto& sketch) { return sketch.sums().empty(); };
  if (std::ranges::all_of(observation.sketches(), is_empty)) observation.clear_sketches();
  std::string subjects;
  for (const auto& subject : observation.subjects()) subject.AppendToString(&subjects);
  if (subjects == std::exchange(previous_subjects_, subjects)) observation.clear_subjects();
  return observation;
}

v1::Checkpoint::Piece PieceOf(const ElementRange& range) {
  v1::Checkpoint::Piece piece;
  piece.set_offset(range.first);
  piece.set_length(range.values.numel());
  if (!range.stripe) return piece;
  piece.mutable_stripe()->set_period(range.stripe->period);
  piece.mutable_stripe()->set_begin(range.stripe->begin);
  piece.mutable_stripe()->set_width(range.stripe->width);
  return piece;
}

void MeasurePieces(const Share& share, std::vector<v1::Checkpoint::Piece> pieces,
                   v1::Trace& trace) {
  const bool takes_own = pieces.empty();
  std::vector<ElementRange> ranges;
  for (ElementRange range : share) {
    if (takes_own) pieces.push_back(PieceOf(range));
    range.values = range.values.cpu();
    std::ranges::copy(range.Unstriped(), std::back_inserter(ranges));
  }
  for (const v1::Checkpoint::Piece& piece : pieces) {
    const Stripe stripe = StripeOf(piece, INT64_MAX);
    const at::Tensor hash = at::zeros({}, at::kLong);
    const at::Tensor sums = at::zeros({1, kSketchSize}, at::kDouble);
    std::vector<Portion> portions;
    for (const ElementRange& range : ranges) {
      const int64_t begin = std::max(stripe.Before(range.first), piece.offset());
      const int64_t end = std::min(stripe.Before(range.first + range.values.numel()),
                                   piece.offset() + piece.length());
      for (const Stripe::Span span : stripe.Spans(begin, end - begin)) {
        portions.push_back(
            {range.values.narrow(0, span.in_tensor - range.first, span.length), span.in_tensor});
      }
    }
    AddMeasures(portions, hash, {});
    AddSketches(portions, sums);
    v1::Trace::Part& part = *trace.add_parts();
    *part.mutable_piece() = piece;
    part.set_fingerprint(hash.item<int64_t>());
    part.mutable_sketch()->mutable_sums()->Assign(sums.const_data_ptr<double>(),
                                                  sums.const_data_ptr<double>() + kSketchSize);
  }
}

uint64_t JointFingerprint(const Mesh& mesh, const std::vector<Subject>& subjects) {
  const std::vector<Measurement> results = Measure(mesh, SharesOf(subjects)).tensors;
  uint64_t joint = 0;
  for (size_t i = 0; i < subjects.size(); ++i) {
    uint64_t term = results[i].fingerprint;
    for (const unsigned char byte : subjects[i].name) term = HashElement(byte, term);
    joint += term;
  }
  return joint;
}

}  // namespace lockstep

#include "worker/engine/partition/partition.h"

#include <set>
#include <tuple>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/graph/shapes.h"
#include "worker/engine/partition/decompose.h"
#include "worker/engine/partition/seeds.h"

namespace lockstep {
namespace {

constexpr PerAxis<CutAxis> kAxes = {kTensorCut, kSpatialCut};

using Rules = PerAxis<std::optional<Rule>>;

// Replaces an operator that writes in place by its functional form, if it has one.
Node OutOfPlace(Node node) {
  const std::string& name = node.op.schema().name();
  const auto functional = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, name.size() - 1), node.op.schema().overload_name()});
  if (functional && functional->schema().arguments().size() == node.arguments.size())
    node.op = *functional;
  return node;
}

// Tells a random node its random site, and where its slice lies in the whole tensor.
void PlaceDraws(Node& node, int64_t random_site, const Cells& result, PerAxis<int> slices) {
  std::vector<int64_t> place = {random_site};
  for (const CutAxis axis : kAxes) {
    const std::optional<Cut>& cut = result.cuts[axis];
    if (cut)
      std::ranges::copy(
          std::array{cut->dim, cut->parts, cut->borders.back(), cut->borders[slices[axis]]},
          std::back_inserter(place));
  }
  for (Argument& argument : node.arguments) {
    if (argument.kind == Argument::kRandomKey) argument.constant = place;
  }
}

class Partitioner {
 public:
  Partitioner(const Model& model, Values shapes, PerAxis<TileRange> own)
      : model_(model),
        whole_(model.graph),
        aliases_(whole_),
        gradients_(whole_),
        readers_(OnlyReaders(whole_)),
        shapes_(std::move(shapes)),
        editor_(part_.graph),
        writer_(own, part_.graph, part_.shapes) {
    part_.graph.inputs = whole_.inputs;
    part_.whole_values = part_.graph.values = whole_.values;
    part_.graph.differentiates = whole_.differentiates;
    shapes_.resize(whole_.values);
    part_.shapes = shapes_;
  }

  absl::StatusOr<Part> Run(const ModelCut& cut) {
    sync_group_ = cut.sync_group;
    is_cut_ = cut.slices != PerAxis<int>{1, 1};
    RETURN_IF_ERROR(PlaceState(cut.slices[kTensorCut]));
    for (const Input& input : whole_.inputs) part_.cells[input.value] = {.ids = {input.value}};
    if (cut.slices[kSpatialCut] > 1) {
      ASSIGN_OR_RETURN(const Cut slabs,
                       ShardInput(whole_, shapes_, cut.spatial_dim, cut.slices[kSpatialCut]));
      const ValueId input = whole_.inputs[0].value;
      part_.cells[input] = writer_.Move(part_.cells[input], kSpatialCut, {Move::kSplit, slabs},
                                        shapes_[input], whole_.nodes[0]);
    }
    const std::set<int> skipped = CountOnlyNodes();
    for (const Unit& unit : whole_.units) {
      editor_.BeginUnit(unit.name);
      // A move belongs to the unit that needs it.
      moved_.clear();
      for (index_ = unit.begin; index_ < unit.end; ++index_) {
        const Node& node = whole_.nodes[index_];
        if (skipped.contains(index_)) continue;
        const bool copies =
            is_cut_ && aliases_.final_writers().contains(index_) && !KeepsHistoryUnrecorded(node);
        RETURN_IF_ERROR(Add(copies ? OutOfPlace(node) : node));
        part_.model_nodes.resize(part_.graph.nodes.size(), index_);
      }
    }
    part_.graph.loss = part_.cells.at(whole_.loss).ids[0];
    if (whole_.tally) part_.graph.tally = part_.cells.at(*whole_.tally).ids[0];
    part_.slices = writer_.slices();
    return std::move(part_);
  }

 private:
  // Finds the nodes that only the count and the totals need. Those are taken before the pass, on
  // the whole graph.
  std::set<int> CountOnlyNodes() const {
    if (CountedValues(whole_).empty()) return {};
    const std::vector<int> counting = Slice(whole_, CountedValues(whole_));
    std::set<int> nodes(counting.begin(), counting.end());
    std::vector<ValueId> wanted = {whole_.loss};
    for (const State& state : whole_.state) wanted.push_back(state.value);
    for (const Node& node : whole_.nodes) {
      if (node.results.empty()) std::ranges::copy(ValuesOf(node), std::back_inserter(wanted));
    }
    for (const int index : Slice(whole_, wanted)) nodes.erase(index);
    return nodes;
  }

  absl::Status PlaceState(int slices) {
    std::map<ValueId, Cut> cuts;
    if (slices > 1) {
      ASSIGN_OR_RETURN(cuts, ShardParameters(model_, shapes_, slices));
    }
    for (int index = 0; index < std::ssize(whole_.state); ++index) {
      const State& state = whole_.state[index];
      Cells& cells = part_.cells[state.value] = {.ids = {state.value}};
      if (cuts.contains(state.value))
        cells = writer_.Fresh({{true, false}, {cuts[state.value]}}, shapes_[state.value]);
      for (const PerAxis<int> at : writer_.SlicesOf(cells.is_spread)) {
        State& local = part_.graph.state.emplace_back(state);
        Part::Origin& origin = part_.origins.emplace_back(Part::Origin{index, {}});
        const std::optional<Cut>& cut = cells.cuts[kTensorCut];
        if (!cut) continue;
        local.value = writer_.At(cells, at);
        local.shape[cut->dim] = cut->Length(at[kTensorCut]);
        origin.stripe =
            cut->StripeOf(at[kTensorCut],
                          c10::multiply_integers(at::IntArrayRef(state.shape).slice(cut->dim + 1)));
      }
    }
    return absl::OkStatus();
  }

  RuleContext ContextOf(const Node& node, CutAxis axis) const {
    const bool has_reader = !node.results.empty() && node.results[0] < whole_.values;
    RuleContext context = {
        node, axis, shapes_, {}, has_reader ? readers_[node.results[0]] : nullptr};
    for (const ValueId value : ValuesOf(node)) {
      if (const auto& cut = part_.cells.at(value).cuts[axis]) context.cuts[value] = *cut;
    }
    return context;
  }

  // A value that is written in place stays whole, so that all its aliases see the write.
  bool IsWritten(ValueId value) const {
    return value < whole_.values && !aliases_.Writers(value).empty();
  }

  absl::Status Add(const Node& node) {
    const PerAxis<RuleContext> contexts = {ContextOf(node, kTensorCut),
                                           ContextOf(node, kSpatialCut)};
    const bool meets_cut = !contexts[0].cuts.empty() || !contexts[1].cuts.empty();
    gradients_.Visit(node, shapes_);
    if (meets_cut && node.op.Is(OperatorTraits::Kind::kSizeQuery)) return AddSize(node);
    if (meets_cut && node.op.Is(OperatorTraits::Kind::kGradient)) return AddGradient(node);

    const bool stays_cut =
        meets_cut && !node.op.schema().is_mutable() &&
        std::ranges::none_of(node.results, std::bind_front(&Partitioner::IsWritten, this));
    if (stays_cut || (sync_group_ && node.op.traits().decomposition ==
                                         OperatorTraits::Decomposition::kBatchNorm)) {
      if (const std::vector<Node> steps = Decompose(contexts, sync_group_, shapes_);
          !steps.empty()) {
        for (const Node& step : steps) RETURN_IF_ERROR(Add(step));
        return absl::OkStatus();
      }
    }
    Rules rules;
    if (stays_cut) {
      for (const CutAxis axis : kAxes) {
        if (contexts[axis].cuts.empty()) continue;
        ASSIGN_OR_RETURN(rules[axis], FindRule(contexts[axis]));
      }
      if (Clash(rules)) rules[kSpatialCut].reset();
    }
    Write(node, rules);
    return absl::OkStatus();
  }

  // Whether both axes would shard the same dim.
  static bool Clash(const Rules& rules) {
    if (!rules[0] || !rules[1]) return false;
    const auto clashes = [&](const auto& need) {
      return rules[1]->needs.contains(need.first) &&
             rules[1]->needs.at(need.first).dim == need.second.dim;
    };
    return std::ranges::any_of(rules[0]->needs, clashes) ||
           (rules[0]->result && rules[1]->result && rules[0]->result->dim == rules[1]->result->dim);
  }

  // A query of a sharded dim must give the whole value's size.
  absl::Status AddSize(const Node& node) {
    const ValueId tensor = node.arguments[0].value;
    const Cells& cells = part_.cells.at(tensor);
    const at::Tensor& shape = shapes_[tensor].toTensor();
    const int64_t dim = c10::maybe_wrap_dim(node.arguments[1].constant.toInt(), shape.dim());
    const Cells& size = part_.cells[node.results[0]] = writer_.Fresh({}, {});
    if (std::ranges::any_of(cells.cuts, [&](const auto& cut) { return cut && cut->dim == dim; })) {
      editor_.For(node).Append("lockstep::arithmetic",
                               {Argument::Constant("_operator.pos"),
                                Argument::List({Argument::Constant(shape.size(dim))})},
                               size.ids);
    } else {
      editor_.For(node).Append("aten::sym_size.int",
                               {Argument::Of(cells.ids[0]), node.arguments[1]}, size.ids);
    }
    return absl::OkStatus();
  }

  // One call serves all slices, as the moves that it runs backwards do.
  absl::Status AddGradient(const Node& node) {
    Argument inputs = Argument::List({});
    std::vector<ValueId> results;
    for (size_t i = 0; i < node.results.size(); ++i) {
      const Cells& input = part_.cells.at(node.arguments[1].items.at(i).value);
      for (const ValueId id : input.ids) inputs.items.push_back(Argument::Of(id));
      const Cells& gradient = part_.cells[node.results[i]] =
          writer_.Fresh(input, shapes_[node.results[i]]);
      results.insert(results.end(), gradient.ids.begin(), gradient.ids.end());
    }
    editor_.For(node).Append("lockstep::grad",
                             {Argument::Of(part_.cells.at(node.arguments[0].value).ids[0]), inputs},
                             results);
    return absl::OkStatus();
  }

  // Moves a value to where a node's rules need it. Readers in one unit share a move.
  Cells Fetch(ValueId value, const Node& node, const Rules& rules) {
    Cells cells = part_.cells.at(value);
    const auto move = [&](CutAxis axis, const Move& how) {
      const auto key = std::tuple(cells.ids[0], axis, how.kind, how.cut, how.is_circular, how.fill);
      if (!moved_.contains(key) || IsWritten(value))
        moved_[key] = writer_.Move(cells, axis, how, shapes_[value], node);
      cells = moved_[key];
    };
    for (const CutAxis axis : kAxes) {
      std::optional<Cut> need;
      if (rules[axis] && rules[axis]->needs.contains(value)) need = rules[axis]->needs.at(value);
      const std::optional<Cut> cut = cells.cuts[axis];
      if (!cut || cut == need) continue;
      if (node.op.traits().partition != RuleKey::kAllGathers && !node.is_eval_only &&
          (part_.fallbacks.empty() || part_.fallbacks.back() != Describe(node))) {
        part_.fallbacks.push_back(Describe(node));
      }
      move(axis, {Move::kGather, *cut});
    }
    for (const CutAxis axis : kAxes) {
      if (!rules[axis]) continue;
      const bool is_needed_cut = rules[axis]->needs.contains(value);
      if (is_needed_cut && !cells.cuts[axis])
        move(axis, {Move::kSplit, rules[axis]->needs.at(value)});
      if (!is_needed_cut && gradients_.Reaches(value)) move(axis, {Move::kFanOut});
      if (rules[axis]->halo && value == node.arguments[0].value) move(axis, *rules[axis]->halo);
    }
    return cells;
  }

  void Write(const Node& node, const Rules& rules) {
    std::map<ValueId, Cells> reads;
    for (const ValueId value : ValuesOf(node)) {
      if (!reads.contains(value)) reads[value] = Fetch(value, node, rules);
    }
    Cells layout;
    for (const CutAxis axis : kAxes) {
      layout.is_spread[axis] = rules[axis].has_value();
      if (rules[axis]) layout.cuts[axis] = rules[axis]->result;
    }
    for (const ValueId result : node.results)
      part_.cells[result] = writer_.Fresh(layout, shapes_[result]);
    for (const PerAxis<int> slices : writer_.SlicesOf(layout.is_spread)) {
      Node local = node;
      ReplaceReads(local, [&](ValueId value) { return writer_.At(reads.at(value), slices); });
      for (ValueId& result : local.results) result = writer_.At(part_.cells[result], slices);
      for (const CutAxis axis : kAxes) {
        if (rules[axis] && rules[axis]->patch) rules[axis]->patch(local, slices[axis]);
      }
      PlaceDraws(local, RandomSiteOf(whole_, index_), layout, slices);
      editor_.Append(std::move(local));
    }
    for (const CutAxis axis : kAxes) {
      if (rules[axis] && !rules[axis]->result) AddUp(node, axis, rules[axis]->averaged);
    }
  }

  // All-reduces the terms that the slices of an axis give for the node's result.
  void AddUp(const Node& node, CutAxis axis, const std::optional<Cut>& averaged) {
    const c10::IValue& shape = shapes_[node.results[0]];
    Cells& terms = part_.cells[node.results[0]];
    if (averaged) {
      const Cells means = std::exchange(terms, writer_.Fresh(terms, shape));
      for (const PerAxis<int> slices : writer_.SlicesOf(terms.is_spread)) {
        const double share = static_cast<double>(averaged->Length(slices[axis])) /
                             static_cast<double>(averaged->size());
        editor_.For(node).Append(
            "aten::mul.Scalar",
            {Argument::Of(writer_.At(means, slices)), Argument::Constant(share)},
            {writer_.At(terms, slices)});
      }
    }
    terms = writer_.Move(terms, axis, {Move::kReduce}, shape, node);
  }

  const Model& model_;
  const Graph& whole_;
  Aliases aliases_;
  GradientReach gradients_;
  std::vector<const Node*> readers_;
  // The shapes of the whole graph's values, and of those that decompositions add.
  Values shapes_;
  Part part_;
  GraphEditor editor_;
  CellWriter writer_;
  bool is_cut_ = false;
  std::optional<int> sync_group_;
  int index_ = 0;  // The index of the model's node that is being partitioned.
  // The results of the moves that the current unit has made so far.
  std::map<std::tuple<ValueId, CutAxis, Move::Kind, Cut, bool, double>, Cells> moved_;
};

}  // namespace

absl::StatusOr<Part> Partition(const Model& model, Values shapes, const ModelCut& cut,
                               PerAxis<TileRange> own) {
  return Partitioner(model, std::move(shapes), own).Run(cut);
}

}  // namespace lockstep

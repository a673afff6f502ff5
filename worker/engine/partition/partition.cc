#include "worker/engine/partition/partition.h"

#include <set>
#include <tuple>

#include "common/status.h"
#include "worker/engine/graph/flow.h"
#include "worker/engine/graph/shapes.h"
#include "worker/engine/partition/decompose.h"
#include "worker/engine/partition/head_exchange.h"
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

// Says where a slice lies in the whole tensor, in the terms of RandomPlace.
std::vector<int64_t> PlaceOfSlice(const Cells& result, PerAxis<int> slices) {
  std::vector<int64_t> place;
  for (const CutAxis axis : kAxes) {
    const std::optional<Cut>& cut = result.cuts[axis];
    if (cut && cut->is_of_tokens) {
      place.insert(place.end(), {cut->dim, 0, 0, slices[axis]});
    } else if (cut) {
      place.insert(place.end(),
                   {cut->dim, cut->parts, cut->borders.back(), cut->borders[slices[axis]]});
    }
  }
  return place;
}

// Tells a random node its random site, and the place of its slice.
void PlaceDraws(Node& node, int64_t random_site, std::vector<int64_t> place) {
  place.insert(place.begin(), random_site);
  for (Argument& argument : node.arguments) {
    if (argument.kind == Argument::kRandomKey) argument.constant = place;
  }
}

// Returns the position of an argument of which the operator reads only the dtype and the device.
std::optional<size_t> PrototypeArgument(const Node& node) {
  if (BaseName(node).starts_with("new_")) return 0;
  const bool is_cast_to_other =
      BaseName(node) == "to" && node.op.schema().overload_name() == "other";
  return BaseName(node) == "type_as" || is_cast_to_other ? std::optional(1) : std::nullopt;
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

  absl::StatusOr<Part> Run(const ModelCut& cut, ExpertPlace experts) {
    sync_group_ = cut.sync_group;
    is_cut_ = cut.slices != PerAxis<int>{1, 1};
    RETURN_IF_ERROR(PlaceState(cut.slices[kTensorCut], experts));
    for (const Input& input : whole_.inputs) part_.cells[input.value] = {.ids = {input.value}};
    if (cut.slices[kSpatialCut] > 1) {
      part_.cuts_tokens = cut.is_of_tokens;
      const int count = cut.slices[kSpatialCut];
      ASSIGN_OR_RETURN(const Cut slabs, cut.is_of_tokens
                                            ? ShardTokens(whole_, shapes_, count)
                                            : ShardInput(whole_, shapes_, cut.spatial_dim, count));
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

  absl::Status PlaceState(int slices, ExpertPlace experts) {
    std::map<ValueId, Cut> cuts;
    if (slices > 1) {
      ASSIGN_OR_RETURN(cuts, ShardParameters(model_, shapes_, slices));
    }
    for (int index = 0; index < std::ssize(whole_.state); ++index) {
      const State& state = whole_.state[index];
      std::vector<int64_t> shape = state.shape;
      TileRange own_experts;
      if (state.is_stack) {
        own_experts = PartOf(static_cast<int>(shape[0]), experts.ranks, experts.coordinate);
        shape[0] = own_experts.size();
        part_.shapes[state.value] = shapes_[state.value] = Meta(shape, state.dtype);
      }
      Cells& cells = part_.cells[state.value] = {.ids = {state.value}};
      if (cuts.contains(state.value))
        cells = writer_.Fresh({{true, false}, {cuts[state.value]}}, shapes_[state.value]);
      for (const PerAxis<int> at : writer_.SlicesOf(cells.is_spread)) {
        State& local = part_.graph.state.emplace_back(state);
        local.shape = shape;
        Part::Origin& origin =
            part_.origins.emplace_back(Part::Origin{index, {}, own_experts.begin});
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

  // Returns a value that stands for any one cell of `value`, which has that value's dtype.
  ValueId PrototypeOf(ValueId value) {
    shapes_.emplace_back();
    const auto prototype = static_cast<ValueId>(shapes_.size() - 1);
    part_.cells[prototype] = {.ids = {part_.cells.at(value).ids[0]}};
    return prototype;
  }

  absl::Status Add(Node node) {
    if (const std::optional<size_t> at = PrototypeArgument(node); at && part_.cuts_tokens) {
      ValueId& value = node.arguments[*at].value;
      if (value >= 0 && part_.cells.at(value).cuts[kSpatialCut]) value = PrototypeOf(value);
    }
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
    if (rules[kSpatialCut] && rules[kSpatialCut]->runs_by_heads) return WriteByHeads(node, rules);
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
    if (const auto& cut = cells.cuts[kSpatialCut]; cut && cut->is_of_tokens && cut->dim == dim) {
      const ValueId own = writer_.Fresh({}, {}).ids[0];
      editor_.For(node).Append("aten::sym_size.int",
                               {Argument::Of(cells.ids[0]), node.arguments[1]}, {own});
      const Argument whole = {.kind = Argument::kSizeOfWhole,
                              .constant = writer_.SlicesOf({})[0][kSpatialCut],
                              .items = {Argument::Of(own)}};
      editor_.For(node).Append("lockstep::arithmetic",
                               {Argument::Constant("_operator.pos"), Argument::List({whole})},
                               size.ids);
    } else if (std::ranges::any_of(cells.cuts,
                                   [&](const auto& cut) { return cut && cut->dim == dim; })) {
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
      // Every rank has the whole rows of tokens that it has split.
      if (cut->is_of_tokens && value == whole_.inputs[0].value) {
        cells = {.ids = {value}};
        continue;
      }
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
    WriteSlices(node, rules, reads, std::bind_front(PlaceOfSlice, layout));
    for (const CutAxis axis : kAxes) {
      if (rules[axis] && !rules[axis]->result) AddUp(node, axis, rules[axis]->averaged);
    }
  }

  absl::Status WriteByHeads(const Node& node, const Rules& rules) {
    ASSIGN_OR_RETURN(
        const HeadExchange exchange,
        HeadExchange::Plan(node, shapes_, rules[kTensorCut], *rules[kSpatialCut]->result));
    const Cut& heads = exchange.heads();
    if (heads.size() % heads.slices() != 0) part_.uneven_heads = heads.size();
    std::map<ValueId, Cells> reads;
    for (const ValueId value : ValuesOf(node)) {
      if (reads.contains(value)) continue;
      const Cells cells =
          Fetch(value, node, exchange.HasOnlyHeads(value) ? Rules{rules[kTensorCut]} : rules);
      reads[value] = exchange.ToHeads(value, cells, writer_, part_.graph);
    }
    const ValueId result = node.results[0];
    Cells& cells = part_.cells[result] = writer_.Fresh(
        {{rules[kTensorCut].has_value(), true}, {std::nullopt, heads}}, exchange.ShapeOf(result));
    WriteSlices(node, rules, reads, [&](PerAxis<int> slices) -> std::vector<int64_t> {
      const int64_t before = rules[kTensorCut] ? slices[kTensorCut] * heads.size() : 0;
      return {1, 1, shapes_[result].toTensor().size(1),
              before + heads.borders[slices[kSpatialCut]]};
    });
    cells = exchange.ToTokens(cells, writer_);
    return absl::OkStatus();
  }

  // Appends a copy of the node for each of the rank's slices. Its results have their cells already.
  void WriteSlices(const Node& node, const Rules& rules, const std::map<ValueId, Cells>& reads,
                   const std::function<std::vector<int64_t>(PerAxis<int>)>& place_of) {
    for (const PerAxis<int> slices :
         writer_.SlicesOf({rules[0].has_value(), rules[1].has_value()})) {
      Node local = node;
      ReplaceReads(local, [&](ValueId value) { return writer_.At(reads.at(value), slices); });
      for (ValueId& result : local.results) result = writer_.At(part_.cells[result], slices);
      for (const CutAxis axis : kAxes) {
        if (rules[axis] && rules[axis]->patch) rules[axis]->patch(local, slices[axis]);
      }
      PlaceDraws(local, RandomSiteOf(whole_, index_), place_of(slices));
      editor_.Append(std::move(local));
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
                               PerAxis<TileRange> own, ExpertPlace experts) {
  return Partitioner(model, std::move(shapes), own).Run(cut, experts);
}

}  // namespace lockstep

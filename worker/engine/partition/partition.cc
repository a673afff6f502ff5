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

void Rename(std::vector<Argument>& arguments, const std::function<ValueId(ValueId)>& new_id) {
  for (Argument& argument : arguments) {
    if (argument.kind == Argument::kValue) argument.value = new_id(argument.value);
    Rename(argument.items, new_id);
  }
}

// The same operator with a new result in place of a write, if there is one.
Node OutOfPlace(Node node) {
  const std::string& name = node.op.schema().name();
  const auto twin = c10::Dispatcher::singleton().findSchema(
      {name.substr(0, name.size() - 1), node.op.schema().overload_name()});
  if (twin && twin->schema().arguments().size() == node.arguments.size()) node.op = *twin;
  return node;
}

// Fixes the node's site in the random stream, and the place of this slice in its tensor.
void PlaceDraws(Node& node, int site, const Cells& result, PerAxis<int> slices) {
  std::vector<int64_t> place = {site};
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
        readers_(OnlyReaders(whole_)),
        shapes_(std::move(shapes)),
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
                       CutInput(whole_, shapes_, cut.spatial_dim, cut.slices[kSpatialCut]));
      const ValueId input = whole_.inputs[0].value;
      part_.cells[input] = writer_.Move(part_.cells[input], kSpatialCut, {Move::kSplit, slabs},
                                        shapes_[input], whole_.nodes[0]);
    }
    const std::set<int> skipped = CountOnlyNodes();
    for (const Unit& unit : whole_.units) {
      // A move belongs to the unit that needs it.
      moved_.clear();
      for (site_ = unit.begin; site_ < unit.end; ++site_) {
        const Node& node = whole_.nodes[site_];
        if (skipped.contains(site_)) continue;
        RETURN_IF_ERROR(
            Add(is_cut_ && aliases_.final_writers().contains(site_) ? OutOfPlace(node) : node));
        part_.sites.resize(part_.graph.nodes.size(), site_);
      }
      const int begin = part_.graph.units.empty() ? 0 : part_.graph.units.back().end;
      part_.graph.units.push_back({unit.name, begin, static_cast<int>(part_.graph.nodes.size())});
    }
    part_.graph.loss = part_.cells.at(whole_.loss).ids[0];
    part_.slices = writer_.slices();
    return std::move(part_);
  }

 private:
  std::set<int> CountOnlyNodes() const {
    if (!whole_.count) return {};
    const std::vector<int> counting = Slice(whole_, {*whole_.count});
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
      ASSIGN_OR_RETURN(cuts, CutParameters(model_, shapes_, slices));
    }
    for (int index = 0; index < std::ssize(whole_.state); ++index) {
      const State& state = whole_.state[index];
      if (state.role == State::kParameter && state.requires_grad) has_gradient_.insert(state.value);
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

  Site SiteOf(const Node& node, CutAxis axis) const {
    const bool has_reader = !node.results.empty() && node.results[0] < whole_.values;
    Site site = {node, axis, shapes_, {}, has_reader ? readers_[node.results[0]] : nullptr};
    for (const ValueId value : ValuesOf(node)) {
      if (const auto& cut = part_.cells.at(value).cuts[axis]) site.cuts[value] = *cut;
    }
    return site;
  }

  // A value that is written in place stays whole, so that all its aliases see the write.
  bool IsWritten(ValueId value) const {
    return value < whole_.values && !aliases_.Writers(value).empty();
  }

  absl::Status Add(const Node& node) {
    const PerAxis<Site> sites = {SiteOf(node, kTensorCut), SiteOf(node, kSpatialCut)};
    const bool meets_cut = !sites[0].cuts.empty() || !sites[1].cuts.empty();
    const std::string_view name = BaseName(node);
    const auto has_gradient = [&](ValueId value) { return has_gradient_.contains(value); };
    if (name == "watch" ||
        (node.records_gradient && std::ranges::any_of(ValuesOf(node), has_gradient))) {
      std::ranges::copy_if(
          node.results, std::inserter(has_gradient_, has_gradient_.end()), [&](ValueId result) {
            return shapes_[result].isTensor() ? shapes_[result].toTensor().is_floating_point()
                                              : name != "sym_size";
          });
    }
    if (meets_cut && name == "sym_size") return AddSize(node);
    if (meets_cut && name == "grad") return AddGradient(node);

    const bool stays_cut =
        meets_cut && !node.op.schema().is_mutable() &&
        std::ranges::none_of(node.results, std::bind_front(&Partitioner::IsWritten, this));
    if (stays_cut || (sync_group_ && name == "batch_norm")) {
      if (const std::vector<Node> steps = Decompose(sites, sync_group_, shapes_); !steps.empty()) {
        for (const Node& step : steps) RETURN_IF_ERROR(Add(step));
        return absl::OkStatus();
      }
    }
    Rules rules;
    if (stays_cut) {
      for (const CutAxis axis : kAxes) {
        if (sites[axis].cuts.empty()) continue;
        ASSIGN_OR_RETURN(rules[axis], FindRule(sites[axis]));
      }
      if (Clash(rules)) rules[kSpatialCut].reset();
    }
    Write(node, rules);
    return absl::OkStatus();
  }

  // Whether both axes would cut one dim.
  static bool Clash(const Rules& rules) {
    if (!rules[0] || !rules[1]) return false;
    const auto clashes = [&](const auto& need) {
      return rules[1]->needs.contains(need.first) &&
             rules[1]->needs.at(need.first).dim == need.second.dim;
    };
    return std::ranges::any_of(rules[0]->needs, clashes) ||
           (rules[0]->result && rules[1]->result && rules[0]->result->dim == rules[1]->result->dim);
  }

  absl::Status AddSize(const Node& node) {
    const ValueId tensor = node.arguments[0].value;
    const Cells& cells = part_.cells.at(tensor);
    const at::Tensor& shape = shapes_[tensor].toTensor();
    const int64_t dim = c10::maybe_wrap_dim(node.arguments[1].constant.toInt(), shape.dim());
    const Cells& size = part_.cells[node.results[0]] = writer_.Fresh({}, {});
    if (std::ranges::any_of(cells.cuts, [&](const auto& cut) { return cut && cut->dim == dim; })) {
      writer_.Append(node, "lockstep::arithmetic",
                     {Argument::Constant("_operator.pos"),
                      Argument::List({Argument::Constant(shape.size(dim))})},
                     size.ids);
    } else {
      writer_.Append(node, "aten::sym_size.int", {Argument::Of(cells.ids[0]), node.arguments[1]},
                     size.ids);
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
    writer_.Append(node, "lockstep::grad",
                   {Argument::Of(part_.cells.at(node.arguments[0].value).ids[0]), inputs}, results);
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
      if (BaseName(node) != "class_loss" &&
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
      if (!is_needed_cut && has_gradient_.contains(value)) move(axis, {Move::kFanOut});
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
      Rename(local.arguments, [&](ValueId value) { return writer_.At(reads.at(value), slices); });
      for (ValueId& result : local.results) result = writer_.At(part_.cells[result], slices);
      for (const CutAxis axis : kAxes) {
        if (rules[axis] && rules[axis]->patch) rules[axis]->patch(local, slices[axis]);
      }
      PlaceDraws(local, site_, layout, slices);
      part_.graph.nodes.push_back(std::move(local));
    }
    for (const CutAxis axis : kAxes) {
      if (rules[axis] && !rules[axis]->result) AddUp(node, axis, rules[axis]->averaged);
    }
  }

  void AddUp(const Node& node, CutAxis axis, const std::optional<Cut>& averaged) {
    const c10::IValue& shape = shapes_[node.results[0]];
    Cells& terms = part_.cells[node.results[0]];
    if (averaged) {
      const Cells means = std::exchange(terms, writer_.Fresh(terms, shape));
      for (const PerAxis<int> slices : writer_.SlicesOf(terms.is_spread)) {
        const double share = static_cast<double>(averaged->Length(slices[axis])) /
                             static_cast<double>(averaged->size());
        writer_.Append(node, "aten::mul.Scalar",
                       {Argument::Of(writer_.At(means, slices)), Argument::Constant(share)},
                       {writer_.At(terms, slices)});
      }
    }
    terms = writer_.Move(terms, axis, {Move::kReduce}, shape, node);
  }

  const Model& model_;
  const Graph& whole_;
  Aliases aliases_;
  std::vector<const Node*> readers_;
  Values shapes_;  // Of the whole graph, and of what decomposition adds to it.
  Part part_;
  CellWriter writer_;
  bool is_cut_ = false;
  std::optional<int> sync_group_;
  int site_ = 0;
  std::set<ValueId> has_gradient_;
  std::map<std::tuple<ValueId, CutAxis, Move::Kind, Cut, bool, double>, Cells> moved_;
};

}  // namespace

absl::StatusOr<Part> Partition(const Model& model, Values shapes, const ModelCut& cut,
                               PerAxis<TileRange> own) {
  return Partitioner(model, std::move(shapes), own).Run(cut);
}

}  // namespace lockstep

#include "worker/engine/rows/rewrite.h"

#include <ATen/core/Reduction.h>

#include <algorithm>

#include "worker/engine/graph/editor.h"
#include "worker/engine/ops/dims.h"
#include "worker/engine/rows/mean_loss.h"
#include "worker/engine/rows/rule.h"

namespace lockstep {
namespace {

const Argument kOwnRows = {.kind = Argument::kRows};
const Argument kAllRows = {.kind = Argument::kBatchRows};

class RowRewriter {
 public:
  RowRewriter(const RowPlan& plan, Graph& graph, RecordedShapes& shapes)
      : plan_(plan), graph_(graph), shapes_(shapes) {}

  void Run() {
    GraphEditor(graph_).Rewrite([&](int index, Node node, GraphEditor& /*for_node*/) {
      if (plan_.dropped.contains(index)) return;
      attributes_ = NodeAttributes::Of(node);
      Replace(index, std::move(node));
    });
  }

 private:
  void Replace(int index, Node node) {
    if (plan_.places.contains(index)) node.rows = plan_.places.at(index);
    if (plan_.whole.contains(index)) {
      // A node that writes gets copies of its own.
      if (node.op.schema().is_mutable()) gathered_.clear();
      ReplaceReads(node, std::bind_front(&RowRewriter::Whole, this));
      if (node.op.schema().is_mutable()) gathered_.clear();
    } else if (plan_.use_sizes.contains(index)) {
      for (size_t i = 0; i < node.arguments.size(); ++i) {
        if (!TakesAsSize(node, i)) UseWholeSizes(node.arguments[i]);
      }
    }
    if (BaseName(node) == "squeeze") SpareRows(node);
    if (IsAveraged(index)) {
      const Argument picks =
          Call("aten::ne.Scalar", {Argument::Of(plan_.masks.at(index)), Argument::Constant(0)});
      selected_[index] = Call("aten::sum", {picks});
    }
    if (node.results.size() == 1 && plan_.roles[node.results[0]].kind == RowRole::kSize)
      size_makers_.emplace(node.results[0], node);
    if (plan_.reductions.contains(index)) {
      Reduce(plan_.reductions.at(index), std::move(node));
    } else {
      GraphEditor(graph_).Append(std::move(node));
    }
  }

  Argument Call(std::string_view op, std::vector<Argument> arguments) {
    return GraphEditor(graph_, attributes_).Call(op, std::move(arguments));
  }

  // Like Call, for a result with the shape of the first argument.
  Argument CallAlike(std::string_view op, std::vector<Argument> arguments) {
    const ValueId first = arguments[0].value;
    Argument result = Call(op, std::move(arguments));
    if (shapes_.Find(first) != nullptr) shapes_.Copy(first, result.value);
    return result;
  }

  Argument Arithmetic(const char* function, Argument a, Argument b) {
    return Call("lockstep::arithmetic",
                {Argument::Constant(function), Argument::List({std::move(a), std::move(b)})});
  }

  // Returns the value that the model has in place of `value` when it runs on the whole batch.
  ValueId Whole(ValueId value) {
    const RowRole& role = plan_.roles[value];
    if (role.kind == RowRole::kSize) return WholeSize(value);
    if (role.kind != RowRole::kRows) return value;
    if (!gathered_.contains(value)) {
      // Later readers may need the gradient, even if this one does not.
      const bool records = std::exchange(attributes_.records_gradient, true);
      gathered_[value] = CallAlike("lockstep::gather_rows",
                                   {Argument::Of(value), Argument::Constant(role.rows.dim),
                                    Argument::Constant(std::max<int64_t>(role.rows.repeats, 1))})
                             .value;
      attributes_.records_gradient = records;
    }
    return gathered_[value];
  }

  ValueId WholeSize(ValueId size) {
    if (plan_.roles[size].is_proportional && size_makers_.at(size).arguments[0].value >= 0) {
      const Argument per_row = Arithmetic("_operator.floordiv", Argument::Of(size), kOwnRows);
      return Arithmetic("_operator.mul", per_row, kAllRows).value;
    }
    std::vector<Argument> arguments = size_makers_.at(size).arguments;
    UseWholeSizes(arguments[1]);
    return Call("lockstep::arithmetic", std::move(arguments)).value;
  }

  void UseWholeSizes(Argument& argument) {
    if (argument.kind == Argument::kValue && plan_.roles[argument.value].kind == RowRole::kSize)
      argument.value = WholeSize(argument.value);
    for (Argument& item : argument.items) UseWholeSizes(item);
  }

  // A squeeze would remove the rows' dim from a micro-batch of one row, and from no whole batch.
  void SpareRows(Node& node) const {
    const ValueId x = node.arguments[0].value;
    if (x < 0 || x >= std::ssize(plan_.roles) || plan_.roles[x].kind != RowRole::kRows ||
        node.op.schema().is_mutable())
      return;
    std::set<int64_t> dims = NamedDims(node, shapes_.DimsOf(x));
    if (dims.erase(plan_.roles[x].rows.dim) == 0) return;
    ReplaceCall(node, "aten::squeeze.dims",
                {node.arguments[0], Argument::Constant(std::vector(dims.begin(), dims.end()))});
  }

  bool IsAveraged(int selection) const {
    return plan_.masks.contains(selection) &&
           std::ranges::any_of(plan_.reductions, [&](const auto& entry) {
             return entry.second.form == RowReduction::kMeanOfSelection &&
                    entry.second.selection == selection;
           });
  }

  Argument Total(const Argument& part) {
    const Argument number = {.kind = Argument::kTotal, .constant = std::ssize(graph_.totals)};
    graph_.totals.push_back(part.value);
    return Call("lockstep::total", {number});
  }

  Argument WhereZero(const Argument& x, const Argument& count, int64_t fill) {
    return CallAlike(
        "aten::masked_fill.Scalar",
        {x, Call("aten::eq.Scalar", {count, Argument::Constant(0)}), Argument::Constant(fill)});
  }

  // A mean over nothing counts as 0, so its divisor is 1.
  Argument DivisorOf(const Argument& count) {
    const Argument total = Total(count);
    return WhereZero(total, total, 1);
  }

  // Appends the node, and returns the micro-batch's part of a sum that is the whole batch's result.
  Argument AppendPart(const RowReduction& reduction, Node node) {
    const Argument own = Argument::Of(node.results[0]);
    std::optional<Argument> divisor;
    if (reduction.form == RowReduction::kMeanOfTargets) {
      divisor = DivisorOf(Argument::Of(AppendTargetCount(node, graph_)));
      *FindArgument(node, "reduction") = Argument::Constant(int64_t{at::Reduction::Sum});
    }
    GraphEditor(graph_).Append(std::move(node));
    if (divisor) return CallAlike("aten::div.Tensor", {own, *divisor});
    if (reduction.form == RowReduction::kSum) return own;
    if (reduction.form == RowReduction::kMean)
      return CallAlike("aten::mul.Scalar",
                       {own, Arithmetic("_operator.truediv", kOwnRows, kAllRows)});
    const Argument& count = selected_.at(reduction.selection);
    const Argument wide = Call("aten::to.dtype", {count, Argument::Constant(at::kDouble)});
    const Argument share = Call("aten::div.Tensor", {wide, DivisorOf(count)});
    const Argument part = CallAlike("aten::mul.Tensor", {WhereZero(own, count, 0), share});
    return CallAlike("aten::type_as", {part, own});
  }

  void Reduce(const RowReduction& reduction, Node node) {
    const ValueId result = std::exchange(node.results[0], graph_.NewValue());
    shapes_.Copy(result, node.results[0]);
    const Argument part = AppendPart(reduction, std::move(node));
    if (reduction.is_total) {
      Total(part);
    } else {
      // The step weighs each micro-batch's loss by its rows, which this undoes.
      Call("aten::mul.Scalar", {part, Arithmetic("_operator.truediv", kAllRows, kOwnRows)});
    }
    GraphEditor(graph_).Yield(result);
  }

  const RowPlan& plan_;
  Graph& graph_;
  RecordedShapes& shapes_;
  NodeAttributes attributes_;  // Those of the node that is being replaced.
  std::map<ValueId, ValueId> gathered_;
  std::map<ValueId, Node> size_makers_;
  // The number of entries that each selection picks in the micro-batch, up to a fixed factor.
  std::map<int, Argument> selected_;
};

}  // namespace

bool RewriteForRows(const RowPlan& plan, Graph& graph, RecordedShapes& shapes) {
  const int values = graph.values;
  RowRewriter(plan, graph, shapes).Run();
  return graph.values > values;
}

}  // namespace lockstep

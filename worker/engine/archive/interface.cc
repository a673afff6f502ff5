#include "worker/engine/archive/interface.h"

#include <algorithm>
#include <cmath>
#include <tuple>

#include "common/status.h"
#include "worker/engine/archive/payloads.h"
#include "worker/engine/graph/editor.h"

namespace lockstep {
namespace {

// A tree of Python containers lists its leaves in order. Each leaf is named by the nearest key
// above it, or else after `name`.
void NameLeaves(const Json& tree, const std::string& name, std::vector<std::string>& names) {
  if (tree.at("type").is_null()) {
    names.push_back(name);
    return;
  }
  const Json& context = tree.at("context");
  const Json keys =
      context.is_string() ? Json::parse(context.get<std::string>(), nullptr, false) : Json();
  const Json& children = tree.at("children_spec");
  for (size_t i = 0; i < children.size(); ++i) {
    const bool has_key = keys.is_array() && i < keys.size() && keys[i].is_string();
    NameLeaves(children.at(i), has_key ? keys[i].get<std::string>() : absl::StrCat(name, "_", i),
               names);
  }
}

// Lists the names of forward's arguments, as the user wrote them.
absl::StatusOr<std::vector<std::string>> ArgumentNames(const Json& module) {
  const Json& signature = module.at("module_call_graph").at(0).at("signature");
  ASSIGN_OR_RETURN(const Json parsed,
                   ParseJsonObject(absl::StrCat(R"({"spec":)",
                                                signature.at("in_spec").get<std::string>(), "}")));
  const Json& parts = parsed.at("spec").at(1).at("children_spec");
  const Json& positional = parts.at(0).at("children_spec");
  std::vector<std::string> names;
  for (size_t i = 0; i < positional.size(); ++i) {
    NameLeaves(positional.at(i), signature.at("forward_arg_names").at(i), names);
  }
  NameLeaves(parts.at(1), "", names);
  return names;
}

Bounds BoundsOf(const Json& size, const Json& ranges) {
  if (size.contains("as_int")) return {size["as_int"], size["as_int"]};
  const std::string expression = size.at("as_expr").at("expr_str");
  if (!expression.starts_with("Symbol('") || !ranges.contains(SymbolsIn(expression)[0]))
    return {.least = 1};
  const Json& range = ranges[SymbolsIn(expression)[0]];
  // Export assumes sizes of 2 and more while it traces, and runs on 1 all the same.
  const int64_t least = range.at("min_val").is_null() ? 1 : range["min_val"].get<int64_t>();
  return {least <= 2 ? 1 : least,
          range.at("max_val").is_null() ? Bounds().most : range["max_val"].get<int64_t>()};
}

class InterfaceReader {
 public:
  InterfaceReader(const Zip& zip, const Json& program, const ExportNotes& notes, Model& model)
      : zip_(zip),
        program_(program),
        notes_(notes),
        module_(program.at("graph_module")),
        model_(model) {}

  absl::StatusOr<Interface> Read(c10::ScalarType dtype) {
    interface_.precision.own = dtype;
    ASSIGN_OR_RETURN(weights_, zip_.ReadJson("data/weights/model_weights_config.json"));
    ASSIGN_OR_RETURN(constants_, zip_.ReadJson("data/constants/model_constants_config.json"));
    for (const Json& record : weights_.at("config")) {
      if (record.at("is_param") != true || record.at("use_pickle") != false) continue;
      ASSIGN_OR_RETURN(const c10::ScalarType type,
                       ReadScalarType(record.at("tensor_meta").at("dtype")));
      if (c10::isFloatingType(type)) interface_.precision.replaced.insert(type);
    }
    ASSIGN_OR_RETURN(const std::vector<std::string> names, ArgumentNames(module_));
    size_t arguments = 0;
    for (const Json& spec : module_.at("signature").at("input_specs")) {
      if (spec.contains("user_input")) {
        const std::string& name = names.at(arguments++);
        RETURN_IF_ERROR(
            Within("the argument " + name, AddInput(name, spec["user_input"].at("arg"))));
      } else if (spec.contains("constant_input")) {
        ++arguments;
      } else if (spec.contains("parameter")) {
        RETURN_IF_ERROR(AddState(spec["parameter"], "parameter_name", /*is_saved=*/true));
      } else if (spec.contains("buffer")) {
        RETURN_IF_ERROR(AddState(spec["buffer"], "buffer_name", spec["buffer"].at("persistent")));
      } else if (spec.contains("tensor_constant")) {
        RETURN_IF_ERROR(
            AddState(spec["tensor_constant"], "tensor_constant_name", /*is_saved=*/false));
      } else {
        return BadInput("it takes a script object or an effect token, which cannot be loaded");
      }
    }
    RETURN_IF_ERROR(AgreeOnRows());
    return std::move(interface_);
  }

 private:
  absl::Status AddInput(const std::string& name, const Json& argument) {
    if (argument.contains("as_none")) return absl::OkStatus();
    if (!argument.contains("as_tensor"))
      return BadInput("it is no tensor; pass a tensor or a fixed number");
    if (std::ranges::count(model_.graph.inputs, name, &Input::name) > 0)
      return BadInput("two inputs have this name");
    const std::string placeholder = argument["as_tensor"].at("name");
    const Json& meta = module_.at("graph").at("tensor_values").at(placeholder);
    ASSIGN_OR_RETURN(const c10::ScalarType type, ReadScalarType(meta.at("dtype")));
    Input input = {.name = name, .dtype = interface_.precision(type), .shape = {}};
    for (const Json& size : meta.at("sizes"))
      input.shape.push_back(BoundsOf(size, program_.at("range_constraints")));
    if (input.shape.empty())
      return BadInput("it has no dims, but each input needs a row for each sample");
    const ValueId value = GraphEditor(model_.graph).AddInput(std::move(input));
    interface_.scope[placeholder] = Argument::Of(value);
    return RecordShape(value, meta, interface_.precision, model_.recorded_shapes);
  }

  absl::Status AgreeOnRows() {
    std::vector<Input>& inputs = model_.graph.inputs;
    if (inputs.empty()) return BadInput("its forward takes no tensor");
    Bounds rows;
    for (const Input& input : inputs) {
      rows = {std::max(rows.least, input.shape[0].least), std::min(rows.most, input.shape[0].most)};
    }
    if (rows.least > rows.most)
      return BadInput("its inputs differ in dim 0, which must be the batch");
    for (Input& input : inputs) input.shape[0] = rows;
    return absl::OkStatus();
  }

  absl::Status AddState(const Json& spec, const std::string& name_key, bool is_saved) {
    const std::string name = spec.at(name_key);
    const bool is_weight = weights_.at("config").contains(name);
    ASSIGN_OR_RETURN(
        Payload payload,
        Within(name, ReadPayload(is_weight ? "data/weights/" : "data/constants/",
                                 (is_weight ? weights_ : constants_).at("config").at(name))));
    const std::optional<AbsentTensor> absent = notes_.FindAbsent(name);
    if (absent) {
      payload.entry = absent->first_name;
    } else {
      RETURN_IF_ERROR(Within(name, CheckPresent(zip_, payload)));
    }
    if (interface_.state.contains(name)) return BadInput("it lists ", name, " twice");
    const bool is_parameter = name_key == "parameter_name" && c10::isFloatingType(payload.dtype);
    if (c10::isComplexType(payload.dtype) && is_saved) {
      return BadInput(name, " is complex; keep it as torch.view_as_real gives it");
    }
    std::vector<State>& all = model_.graph.state;
    // Tied tensors are the same view of the same bytes.
    const auto [view, is_new] = views_.try_emplace(
        {payload.entry, payload.offset, payload.shape, payload.strides, is_parameter, is_saved},
        static_cast<int>(all.size()));
    if (is_new) {
      GraphEditor(model_.graph)
          .AddState({.name = name,
                     .role = is_parameter ? State::kParameter : State::kConstant,
                     .dtype = is_parameter ? interface_.precision.own
                                           : interface_.precision(payload.dtype),
                     .shape = payload.shape,
                     .requires_grad = is_parameter && payload.requires_grad,
                     .is_saved = is_saved});
      if (absent && !absent->initial) model_.without_values.push_back(view->second);
      if (!absent && is_parameter) model_.extents[view->second] = ExtentsOf(zip_, payload);
      model_.initial.push_back(absent ? absent->initial.value_or(std::nan(""))
                                      : ReaderOf(zip_, std::move(payload)));
    } else {
      all[view->second].aliases.push_back(name);
    }
    interface_.state[name] = all[view->second].value;
    interface_.scope[spec.at("arg").at("name")] = Argument::Of(all[view->second].value);
    return absl::OkStatus();
  }

  using View =
      std::tuple<std::string, int64_t, std::vector<int64_t>, std::vector<int64_t>, bool, bool>;

  const Zip& zip_;
  const Json& program_;
  const ExportNotes& notes_;
  const Json& module_;
  Model& model_;
  Json weights_;
  Json constants_;
  std::map<View, int> views_;
  Interface interface_;
};

}  // namespace

absl::StatusOr<Interface> ReadInterface(const Zip& zip, const Json& program,
                                        const ExportNotes& notes, c10::ScalarType dtype,
                                        Model& model) {
  return InterfaceReader(zip, program, notes, model).Read(dtype);
}

}  // namespace lockstep

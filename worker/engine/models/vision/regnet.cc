#include "worker/engine/models/vision/regnet.h"

#include <cmath>

#include "absl/strings/str_cat.h"
#include "worker/engine/mesh/random.h"

namespace lockstep {
namespace {

struct Widths {
  int depth, w_0;
  double w_a, w_m;
  int group_width;
};

Widths WidthsOf(const v1::RegNet& spec) {
  if (spec.preset() == v1::RegNet::Y_400MF) return {16, 48, 27.89, 2.09, 8};
  if (spec.preset() == v1::RegNet::Y_16GF) return {18, 200, 106.23, 2.48, 112};
  return {spec.depth(), spec.w_0(), spec.w_a(), spec.w_m(), spec.group_width()};
}

// Rounds halves to the even neighbour, as Python does.
int64_t Round(double value) { return std::llrint(value); }

struct Convolution {
  int64_t in = 0;
  int64_t out = 0;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t groups = 1;
  bool has_bias = false;
};

class Blocks {
 public:
  explicit Blocks(Builder& b) : b_(b) {}

  // Adds a convolution, batch norm and, if wanted, a ReLU, as the modules 0, 1 and 2 of `path`.
  Terms Normed(const std::string& path, Terms xs, const Convolution& c, bool has_relu) {
    xs = AddBatchNorm(b_, path + ".1", Convolve(path + ".0", std::move(xs), c), c.out);
    return has_relu ? Each(path + ".2", "aten::relu", xs) : xs;
  }

  // Other presets multiply the features by the squeeze-and-excitation gate. The tiny preset passes
  // on the gate itself, which has no biases there.
  Terms Block(const std::string& path, const Terms& xs, const Convolution& shape, int64_t squeezed,
              bool is_tiny) {
    b_.BeginUnit(path);
    const int64_t width = shape.out;
    const Terms shortcut =
        shape.in == width && shape.stride == 1
            ? xs
            : Normed(path + ".proj", xs, {shape.in, width, 1, shape.stride}, false);
    Terms ys = Normed(path + ".f.a", xs, {shape.in, width}, true);
    ys = Normed(path + ".f.b", ys, {width, width, 3, shape.stride, shape.groups}, true);

    const std::string se = path + ".f.se";
    Terms gates = Each(se + ".avgpool", "aten::mean.dim", ys, {Ints{2, 3}, true});
    gates = Convolve(se + ".fc1", gates, {.in = width, .out = squeezed, .has_bias = !is_tiny});
    gates = Convolve(se + ".fc2", Each(se + ".activation", "aten::relu", gates),
                     {.in = squeezed, .out = width, .has_bias = !is_tiny});
    gates = Each(se + ".scale_activation", "aten::sigmoid", gates);
    ys = Normed(path + ".f.c", is_tiny ? gates : Pairs(se, "aten::mul.Tensor", gates, ys),
                {width, width}, false);
    return Each(path + ".activation", "aten::relu", Pairs(path, "aten::add.Tensor", shortcut, ys));
  }

  Terms Each(const std::string& path, std::string_view op, Terms xs,
             std::vector<Operand> more = {}) {
    b_.BeginModule(path);
    more.insert(more.begin(), Term());
    for (Term& x : xs) {
      more[0] = x;
      x = b_.Call(op, more);
    }
    return xs;
  }

 private:
  Terms Convolve(const std::string& path, Terms xs, const Convolution& c) {
    const Ints shape = {c.out, c.in / c.groups, c.kernel, c.kernel};
    const RandomNormal normal = {std::sqrt(2 / static_cast<double>(c.kernel * c.kernel * c.out))};
    const Term weight = b_.Parameter(path + ".weight", shape, normal);
    Operand bias = c10::IValue();
    if (c.has_bias) bias = b_.Parameter(path + ".bias", {c.out}, DefaultUniform(shape));
    return Each(path, "lockstep::conv2d", std::move(xs),
                {weight, bias, Ints(2, c.stride), Ints(2, c.kernel / 2), Ints(2, 1), c.groups});
  }

  Terms Pairs(const std::string& path, std::string_view op, Terms lefts, const Terms& rights) {
    b_.BeginModule(path);
    for (size_t i = 0; i < lefts.size(); ++i) lefts[i] = b_.Call(op, {lefts[i], rights[i]});
    return lefts;
  }

  Builder& b_;
};

}  // namespace

Features AddRegNet(Builder& b, const v1::RegNet& spec, Terms images) {
  const Widths c = WidthsOf(spec);
  Blocks blocks(b);
  int64_t in = 32;
  Terms xs = blocks.Normed("stem", std::move(images), {3, in, 3, 2}, true);
  int64_t stage_width = 0;
  for (int block = 0, stage = 0, within = 0; block < c.depth; ++block, ++within) {
    const int64_t power = Round(std::log((c.w_0 + c.w_a * block) / c.w_0) / std::log(c.w_m));
    const int64_t plain = 8 * Round(c.w_0 * std::pow(c.w_m, power) / 8);
    if (plain != std::exchange(stage_width, plain)) {
      ++stage;
      within = 0;
    }
    const int64_t group = std::min<int64_t>(c.group_width, plain);
    const int64_t groups = Round(static_cast<double>(plain) / static_cast<double>(group));
    xs = blocks.Block(absl::StrCat("trunk_output.block", stage, ".block", stage, "-", within), xs,
                      {in, group * groups, 3, within == 0 ? 2 : 1, groups},
                      Round(0.25 * static_cast<double>(in)), /*is_tiny=*/false);
    in = group * groups;
  }
  return {blocks.Each("avgpool", "aten::mean.dim", xs, {Ints{2, 3}}), in};
}

Model BuildTinyRegNet(const v1::RegNet& spec, at::ScalarType dtype) {
  Builder b(dtype);
  Blocks blocks(b);
  b.BeginUnit("stem");
  const Term input =
      b.AddInput({.name = "input", .dtype = dtype, .shape = std::vector(4, Bounds{2, 2})});
  Terms xs = blocks.Normed("stem", {input}, {2, 4, 3, 2, 1, spec.conv_bias()}, true);
  xs = blocks.Block("trunk_output.block1.block1-0", xs, {4, 8, 3, 2, 2}, 2, /*is_tiny=*/true);

  b.BeginUnit("head");
  Term x = b.Call("aten::reshape", {xs[0], Ints{1, 16}});
  x = blocks.Each("head.1", "aten::relu",
                  {AddLinear(b, "head.0", x, 16, 16, spec.linear_bias())})[0];
  x = AddLinear(b, "head.3", AddLinear(b, "head.2", x, 16, 8, spec.linear_bias()), 8, 15, false);
  b.AddOutput(kLogitsOutput, x, {{1, 1}, {15, 15}});
  return b.FinishWithoutLoss();
}

}  // namespace lockstep

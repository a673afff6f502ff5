#include "worker/engine/data/augment.h"

#include <ATen/ops/arange.h>

#include <algorithm>
#include <array>
#include <cmath>

#include "common/elementary.h"
#include "worker/engine/data/resize.h"
#include "worker/engine/portable/scope.h"

namespace lockstep {
namespace {

// The sequence of random numbers for one crop.
class Draws {
 public:
  Draws(RandomKey key, int number)
      : key_(key), next_(uint64_t{static_cast<uint32_t>(number)} << 32) {}

  double Between(double low, double high) {
    return low + (high - low) * UnitUniform(Philox(key_, next_++).w0);
  }
  int64_t Below(int64_t end) { return static_cast<int64_t>(Between(0, static_cast<double>(end))); }
  bool Chance(double probability) { return Between(0, 1) < probability; }

 private:
  RandomKey key_;
  uint64_t next_;
};

at::Tensor Middle(const at::Tensor& image, int64_t height, int64_t width) {
  return image.narrow(1, (image.size(1) - height) / 2, height)
      .narrow(2, (image.size(2) - width) / 2, width);
}

// Chooses the part of the image that a crop shows: a random one if the crop has a scale, as
// torchvision's RandomResizedCrop does, and otherwise the square in the middle.
at::Tensor Region(const at::Tensor& image, const v1::Data::Crop& crop, Draws& draws) {
  constexpr int kTries = 10;
  const int64_t side = std::min(image.size(1), image.size(2));
  if (crop.scale().empty()) return Middle(image, side, side);
  for (int i = 0; i < kTries; ++i) {
    const double area = static_cast<double>(image.size(1) * image.size(2)) *
                        draws.Between(crop.scale(0), crop.scale(1));
    const double aspect = Pow(4.0 / 3, draws.Between(-1, 1));
    const int64_t height = std::llround(std::sqrt(area / aspect));
    const int64_t width = std::llround(std::sqrt(area * aspect));
    if (std::min(height, width) < 1 || height > image.size(1) || width > image.size(2)) continue;
    const at::Tensor rows = image.narrow(1, draws.Below(image.size(1) - height + 1), height);
    return rows.narrow(2, draws.Below(image.size(2) - width + 1), width);
  }
  return Middle(image, std::min(image.size(1), side * 4 / 3),
                std::min(image.size(2), side * 4 / 3));
}

// Returns the image's 8-bit pixels at the new size.
at::Tensor Resized(const at::Tensor& image, const v1::Data::Resize& resize) {
  const int64_t side = std::min(image.size(1), image.size(2));
  const auto scaled = [&](int64_t length) {
    return resize.square() ? resize.size() : resize.size() * length / side;
  };
  const std::array size = {scaled(image.size(1)), scaled(image.size(2))};
  const bool is_bicubic = resize.filter() == v1::Data::Resize::BICUBIC;
  return ResizeImage(image, size, is_bicubic ? ResizeFilter::kBicubic : ResizeFilter::kBilinear);
}

// Returns a crop before its augmentation, on a scale from 0 to 1.
at::Tensor PlainCrop(const at::Tensor& image, const v1::Data::Crop& crop, Draws& draws) {
  const at::Tensor part = crop.has_resize()
                              ? Middle(Resized(image, crop.resize()), crop.size(), crop.size())
                              : Region(image, crop, draws);
  at::Tensor x = part.to(at::kFloat).contiguous().div_(255);
  if (crop.has_resize()) return x;
  return ResizeImage(x, {crop.size(), crop.size()}, ResizeFilter::kBilinear);
}

at::Tensor Grey(const at::Tensor& x) {
  return x[0].mul(0.2989).add(x[1], 0.587).add(x[2], 0.114).expand_as(x);
}

at::Tensor Blend(const at::Tensor& x, const at::Tensor& other, double factor) {
  return x.mul(factor).add(other, 1 - factor).clamp(0, 1);
}

// Rotates the hue, as HSV defines it, by `share` of a full turn.
at::Tensor TurnHue(const at::Tensor& x, double share) {
  const auto [value, largest] = x.max(0, /*keepdim=*/true);
  const at::Tensor chroma = value.sub(x.amin(0, /*keepdim=*/true));
  const at::Tensor leaning = x.roll(-1, 0).sub(x.roll(1, 0)).gather(0, largest);
  const at::Tensor sixths = leaning.div(chroma.clamp_min(1e-12)).add(largest, 2).add(6 * share);
  const at::Tensor turned = sixths.add(at::arange(5, 0, -2, x.options()).view({3, 1, 1}));
  const at::Tensor k = turned.sub(turned.div(6).floor(), 6);
  return value.sub(chroma.mul(k.minimum(k.neg().add(4)).clamp(0, 1)));
}

at::Tensor Jitter(at::Tensor x, const v1::Data::Augment::ColorJitter& spec, Draws& draws) {
  const auto factor = [&](double reach) {
    return draws.Between(std::max(0.0, 1 - reach), 1 + reach);
  };
  std::array order = {0, 1, 2, 3};
  for (int i = 3; i > 0; --i) std::swap(order[i], order[draws.Below(i + 1)]);
  for (const int change : order) {
    if (change == 0 && spec.brightness() > 0) x = x.mul(factor(spec.brightness())).clamp(0, 1);
    if (change == 1 && spec.contrast() > 0)
      x = Blend(x, Grey(x)[0].mean(), factor(spec.contrast()));
    if (change == 2 && spec.saturation() > 0) x = Blend(x, Grey(x), factor(spec.saturation()));
    if (change == 3 && spec.hue() > 0) x = TurnHue(x, draws.Between(-spec.hue(), spec.hue()));
  }
  return x;
}

// A Gaussian blur whose kernel extends to three standard deviations. The edge pixels are repeated.
at::Tensor Blur(at::Tensor x, double sigma) {
  const auto reach = static_cast<int64_t>(std::ceil(3 * sigma));
  const at::Tensor kernel =
      at::arange(-reach, reach + 1, x.options()).div(sigma).square().mul(-0.5).softmax(0);
  for (const int64_t dim : {2, 1}) {
    const int64_t size = x.size(dim);
    const at::Tensor padded =
        x.index_select(dim, at::arange(-reach, size + reach).clamp(0, size - 1));
    x = x.new_zeros(x.sizes());
    for (int64_t tap = 0; tap <= 2 * reach; ++tap)
      x.add_(padded.narrow(dim, tap, size), kernel[tap].item());
  }
  return x;
}

}  // namespace

at::Tensor MakeCrop(const at::Tensor& image, const v1::Data& spec, const v1::Data::Crop& crop,
                    RandomKey key, int number) {
  const PortableScope portable;
  Draws draws(key, number);
  at::Tensor x = PlainCrop(image, crop, draws);

  const v1::Data::Augment& augment = spec.augment();
  if (draws.Chance(augment.flip())) x = x.flip(2);
  if (draws.Chance(augment.color_jitter().p())) x = Jitter(x, augment.color_jitter(), draws);
  if (draws.Chance(augment.grayscale())) x = Grey(x).contiguous();
  if (draws.Chance(augment.blur().p()))
    x = Blur(x, draws.Between(augment.blur().sigma(0), augment.blur().sigma(1)));
  for (int channel = 0; channel < 3; ++channel)
    x[channel].sub_(spec.mean(channel)).div_(spec.std(channel));
  return x;
}

}  // namespace lockstep

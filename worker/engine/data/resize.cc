#include "worker/engine/data/resize.h"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <vector>

#include "worker/engine/kernels/lanes.h"
#include "worker/engine/kernels/vectorised.h"

namespace lockstep {
namespace {

// The bicubic filter is that of Keys, with a = -1/2.
double FilterAt(ResizeFilter filter, double distance) {
  const double x = std::fabs(distance);
  if (filter == ResizeFilter::kBilinear) return std::max(1 - x, 0.0);
  if (x < 1) return (1.5 * x - 2.5) * x * x + 1;
  return x < 2 ? ((-0.5 * x + 2.5) * x - 4) * x + 2 : 0;
}

// The consecutive pixels of which one new pixel is a weighted mean.
struct Taps {
  int64_t first;
  std::vector<double> weights;
};

std::vector<Taps> TapsOf(int64_t before, int64_t after, ResizeFilter filter) {
  const double scale = static_cast<double>(before) / static_cast<double>(after);
  // To shrink an image without aliasing, the filter is stretched over more pixels.
  const double stretch = std::max(scale, 1.0);
  const double reach = (filter == ResizeFilter::kBilinear ? 1 : 2) * stretch;
  std::vector<Taps> all(after);
  for (int64_t pixel = 0; pixel < after; ++pixel) {
    const double centre = scale * (static_cast<double>(pixel) + 0.5);
    const auto border = [&](double at) { return std::clamp<int64_t>(std::llround(at), 0, before); };
    Taps& taps = all[pixel];
    taps.first = border(centre - reach);
    for (int64_t tap = taps.first; tap < border(centre + reach); ++tap) {
      const double distance = static_cast<double>(tap) - centre + 0.5;
      taps.weights.push_back(FilterAt(filter, distance * (1 / stretch)));
    }
    const double total = std::accumulate(taps.weights.begin(), taps.weights.end(), 0.0);
    for (double& weight : taps.weights) weight /= total;
  }
  return all;
}

// Bytes are weighted in fixed point, with as many bits after the point as 16-bit weights allow.
int FractionBits(const std::vector<Taps>& all) {
  double largest = 0;
  for (const Taps& taps : all) largest = std::max(largest, std::ranges::max(taps.weights));
  int bits = 0;
  while (bits < 22 && std::llround(std::ldexp(largest, bits + 1)) < 1 << 15) ++bits;
  return bits;
}

// Makes each row of `to` from rows of `from`. Both have rows of `width` elements.
template <typename Pixel>
void MixRows(const Pixel* from, int64_t width, const std::vector<Taps>& all, Pixel* to) {
  constexpr bool kIsByte = std::is_integral_v<Pixel>;
  using Sum = std::conditional_t<kIsByte, int32_t, float>;
  const int bits = kIsByte ? FractionBits(all) : 0;
  std::vector<Sum> sums(width);
  for (const Taps& taps : all) {
    std::ranges::fill(sums, (1 << bits) / 2);
    const Pixel* row = from + taps.first * width;
    for (const double exact : taps.weights) {
      const auto weight = static_cast<Sum>(kIsByte ? std::round(std::ldexp(exact, bits)) : exact);
      Vectorised([=, sum = sums.data()] {
        ForLanes(width, [=](int64_t i) { sum[i] += weight * row[i]; });
      });
      row += width;
    }
    to = std::ranges::transform(sums, to, [=](Sum sum) {
           if constexpr (kIsByte) sum = std::clamp(sum >> bits, 0, 255);
           return static_cast<Pixel>(sum);
         }).out;
  }
}

at::Tensor ResizeAlong(const at::Tensor& image, int64_t dim, int64_t size, ResizeFilter filter) {
  if (image.size(dim) == size) return image;
  const at::Tensor from = image.movedim(dim, 0).contiguous();
  const at::Tensor to = from.new_empty({size, from.size(1), from.size(2)});
  const std::vector<Taps> taps = TapsOf(from.size(0), size, filter);
  const auto mix = [&]<typename Pixel>(Pixel) {
    MixRows(from.const_data_ptr<Pixel>(), from.size(1) * from.size(2), taps, to.data_ptr<Pixel>());
  };
  image.scalar_type() == at::kByte ? mix(uint8_t{}) : mix(float{});
  return to.movedim(0, dim);
}

}  // namespace

at::Tensor ResizeImage(const at::Tensor& image, std::array<int64_t, 2> size, ResizeFilter filter) {
  // Bytes are rounded between the two passes, so their order matters.
  return ResizeAlong(ResizeAlong(image, 2, size[1], filter), 1, size[0], filter).contiguous();
}

}  // namespace lockstep

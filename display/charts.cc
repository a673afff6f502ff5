#include "display/charts.h"

#include <algorithm>
#include <array>
#include <cmath>
#include <map>

#include "absl/strings/str_cat.h"
#include "absl/strings/str_format.h"
#include "common/spec/expert_loads.h"
#include "display/html.h"

namespace lockstep {
namespace {

using Points = std::vector<std::pair<double, double>>;

struct Range {
  void Add(double value) {
    low = std::min(low, value);
    high = std::max(high, value);
  }
  double Share(double value) const { return high > low ? (value - low) / (high - low) : 0.5; }

  // Round numbers within the range, at least `least_gap` apart.
  std::vector<double> Ticks(double least_gap) const {
    if (!(high - low > 1e-12 * std::abs(high))) return {low};
    const double power = std::pow(10, std::floor(std::log10((high - low) / 2)));
    const double room = (high - low) / power;
    const double gap = std::max(least_gap, power * (room > 12 ? 5 : room > 5 ? 2 : 1));
    std::vector<double> ticks;
    for (auto count = static_cast<int64_t>(std::ceil(low / gap)); count * gap <= high; ++count)
      ticks.push_back(count * gap);
    return ticks;
  }

  double low = INFINITY;
  double high = -INFINITY;
};

// Reduces a long series to the lowest and the highest point of each stretch, so that no spike is
// lost.
Points Thinned(Points points) {
  constexpr size_t kStretches = 400;
  std::erase_if(points, [](const auto& point) { return !std::isfinite(point.second); });
  if (points.size() <= 2 * kStretches) return points;
  Points kept;
  for (size_t i = 0; i < kStretches; ++i) {
    const auto [low, high] = std::ranges::minmax_element(
        points.begin() + i * points.size() / kStretches,
        points.begin() + (i + 1) * points.size() / kStretches, {}, &Points::value_type::second);
    kept.insert(kept.end(), {*std::min(low, high), *std::max(low, high)});
  }
  return kept;
}

std::string Label(double x, double y, const char* anchor, std::string_view text) {
  return absl::StrFormat(R"(<text x="%.1f" y="%.1f" text-anchor="%s">%s</text>)", x, y, anchor,
                         Escaped(text));
}

std::string Figure(const char* kind, const std::string& title, double width, double height,
                   const std::string& body) {
  return absl::StrFormat(
      R"(<figure class="%s"><figcaption>%s</figcaption><svg viewBox="0 0 %.0f %.0f" role="img" aria-label="%s">%s</svg></figure>)",
      kind, Escaped(title), width, height, Escaped(title), body);
}

// The colour of a distance: from pale blue at fp64's rounding, through yellow at 1e-8, to dark red
// at 1.
std::string Heat(double distance) {
  if (distance <= 0) return distance < 0 ? "none" : "#eef1f4";
  constexpr std::array<std::array<double, 3>, 5> kStops = {
      {{198, 224, 242}, {122, 186, 214}, {250, 222, 120}, {236, 132, 64}, {140, 22, 40}}};
  const double place = std::clamp((std::log10(distance) + 16) / 4, 0.0, 3.999);
  const auto stop = static_cast<size_t>(place);
  const auto mix = [&](int i) {
    return static_cast<int>(std::lerp(kStops[stop][i], kStops[stop + 1][i], place - stop));
  };
  return absl::StrFormat("#%02x%02x%02x", mix(0), mix(1), mix(2));
}

// The colour of a relative load: blue for no tokens, pale at the mean, and red from 3 times that.
std::string LoadColour(double load) {
  const double strength = load < 1 ? 1 - load : std::min((load - 1) / 2, 1.0);
  return absl::StrFormat("hsl(%d,70%%,%.0f%%)", load < 1 ? 207 : 8, 94 - 52 * strength);
}

std::string HeatLegend(double x, double y) {
  std::string body;
  for (int power = -20; power <= 0; power += 4, x += 74) {
    absl::StrAppendFormat(&body, R"(<rect x="%.0f" y="%.0f" width="14" height="10" fill="%s"/>)", x,
                          y - 9, Heat(power < -16 ? 0 : std::pow(10, power)));
    body += Label(x + 18, y, "start",
                  power < -16  ? "equal"
                  : power == 0 ? "1"
                               : absl::StrCat("1e", power));
  }
  return body;
}

}  // namespace

std::string ColourOfRun(int run) {
  constexpr std::array kColours = {"#9aa5b1", "#0b6fb8", "#d95f02", "#1b9e77",
                                   "#a23b9b", "#b8860b", "#c51b3c"};
  if (run < std::ssize(kColours)) return kColours[run];
  // Steps of the golden angle keep any number of hues apart.
  return absl::StrFormat("hsl(%d,65%%,%d%%)", run * 137 % 360, 32 + run % 3 * 14);
}

std::string LineChart(const std::string& title, const std::string& x_name,
                      const std::vector<Series>& all, bool may_coincide) {
  constexpr double kWidth = 480, kHeight = 220, kLeft = 52, kRight = 14, kTop = 8, kBottom = 34;
  std::vector<Points> lines;
  Range xs, ys;
  for (const Series& series : all) {
    for (const auto& [x, y] : lines.emplace_back(Thinned(series.points))) {
      xs.Add(x);
      ys.Add(y);
    }
  }
  if (xs.low > xs.high) return "";
  const auto at_x = [&](double x) { return kLeft + xs.Share(x) * (kWidth - kLeft - kRight); };
  const auto at_y = [&](double y) {
    return kHeight - kBottom - ys.Share(y) * (kHeight - kTop - kBottom);
  };

  std::string body = Label((kWidth + kLeft) / 2, kHeight - 3, "middle", x_name);
  for (const double y : ys.Ticks(0)) {
    absl::StrAppendFormat(&body, R"(<path class="grid" d="M%.0f %.1fH%.0f"/>)", kLeft, at_y(y),
                          kWidth - kRight);
    body += Label(kLeft - 6, at_y(y) + 4, "end", absl::StrFormat("%.5g", y));
  }
  for (const double x : xs.Ticks(1))
    body += Label(at_x(x), kHeight - kBottom + 16, "middle", absl::StrFormat("%.0f", x));
  for (size_t i = 0; i < all.size(); ++i) {
    if (lines[i].empty()) continue;
    std::string path;
    for (const auto& [x, y] : lines[i])
      absl::StrAppendFormat(&path, "%c%.1f %.1f", path.empty() ? 'M' : 'L', at_x(x), at_y(y));
    absl::StrAppendFormat(
        &body,
        R"(<path class="line" d="%sh0" stroke="%s" stroke-width="%.1f"><title>%s</title></path>)",
        path, ColourOfRun(all[i].run),
        all.size() == 1 || !may_coincide ? 2.0 : std::max(1.2, 5.0 - 1.7 * i),
        Escaped(all[i].name));
  }
  return Figure("chart", title, kWidth, kHeight, body);
}

std::string HeatMap(const std::string& title, const v1::Distances& table,
                    const v1::Difference& first) {
  constexpr double kWidth = 980, kLeft = 300, kPanel = 320, kGap = 30, kTop = 20;
  constexpr size_t kMostLabelBytes = 52;
  std::vector<std::string> names;
  std::map<std::string, size_t> places;
  for (const v1::Phase phase : {v1::PARAMETER, v1::GRADIENT}) {
    for (const v1::Distances::Row& row : table.rows()) {
      if (row.phase() == phase && places.try_emplace(row.tensor(), names.size()).second)
        names.push_back(row.tensor());
    }
  }
  if (names.empty()) return "";
  const size_t rows_per_label = names.size() <= 80 ? 1 : names.size() <= 400 ? 3 : 12;
  const double height = 12.0 / rows_per_label;
  const double width = kPanel / table.steps_size();
  const double bottom = kTop + height * names.size();

  std::string body = HeatLegend(kLeft, bottom + 38) + Label(kLeft - 8, bottom + 14, "end", "step");
  for (size_t i = 0; i < names.size(); i += rows_per_label) {
    const std::string& name = names[i];
    const size_t cut =
        name.size() > kMostLabelBytes ? name.find('.', name.size() - kMostLabelBytes) : 0;
    body += Label(kLeft - 8, kTop + height * i + 9, "end",
                  cut == 0 || cut == std::string::npos ? name : "…" + name.substr(cut));
  }
  const auto left_of = [&](v1::Phase phase) {
    return kLeft + (phase == v1::GRADIENT ? 0 : kPanel + kGap);
  };
  for (const v1::Phase phase : {v1::GRADIENT, v1::PARAMETER}) {
    body += Label(left_of(phase), kTop - 7, "start",
                  phase == v1::GRADIENT ? "gradient" : "parameter after the update");
    for (int column = 0; column < table.steps_size(); column += 1 + table.steps_size() / 9)
      body += Label(left_of(phase) + width * (column + 0.5), bottom + 14, "middle",
                    absl::StrCat(table.steps(column)));
  }
  std::string mark;
  for (const v1::Distances::Row& row : table.rows()) {
    for (int column = 0; column < row.distances_size(); ++column) {
      const std::string box = absl::StrFormat(R"(x="%.1f" y="%.1f" width="%.1f" height="%.1f")",
                                              left_of(row.phase()) + width * column,
                                              kTop + height * places[row.tensor()], width, height);
      const double distance = row.distances(column);
      absl::StrAppendFormat(
          &body, R"(<rect class="cell" %s fill="%s"><title>%s, step %d: %.1e</title></rect>)", box,
          Heat(distance), Escaped(row.tensor()), table.steps(column), std::max(0.0, distance));
      if (first.step() == table.steps(column) && first.phase() == row.phase() &&
          first.tensor() == row.tensor())
        mark = absl::StrCat(R"(<rect class="first" )", box, "/>");
    }
  }
  return Figure("heat", title, kWidth, bottom + 46, body + mark);
}

std::string LoadMap(const std::string& title, const v1::StepMetrics& metrics) {
  constexpr double kWidth = 980, kLeft = 300, kPanel = 660, kTop = 6, kHeight = 14;
  if (metrics.expert_loads().empty()) return "";
  std::string body;
  double y = kTop;
  for (const v1::ExpertLoads& layer : metrics.expert_loads()) {
    body += Label(kLeft - 8, y + 11, "end", layer.module());
    const double width = kPanel / layer.tokens_size();
    for (int expert = 0; expert < layer.tokens_size(); ++expert) {
      const double load = RelativeLoad(layer.tokens(expert), layer.tokens());
      absl::StrAppendFormat(
          &body,
          R"(<rect class="load" x="%.1f" y="%.0f" width="%.1f" height="%.0f" fill="%s"><title>expert %d: %d tokens</title></rect>)",
          kLeft + width * expert, y, width, kHeight - 1, LoadColour(load), expert,
          layer.tokens(expert));
    }
    y += kHeight;
  }
  body += Label(kLeft, y + 14, "start", "expert 0") +
          Label(kLeft + kPanel, y + 14, "end", "last expert");
  double x = kLeft;
  for (const auto& [load, name] :
       {std::pair{0.0, "no tokens"}, {1, "the mean"}, {2, "2 × the mean"}, {3, "3 × or more"}}) {
    absl::StrAppendFormat(&body, R"(<rect x="%.0f" y="%.0f" width="14" height="10" fill="%s"/>)", x,
                          y + 25, LoadColour(load));
    body += Label(x + 18, y + 34, "start", name);
    x += 120;
  }
  return Figure("heat", title, kWidth, y + 42, body);
}

}  // namespace lockstep

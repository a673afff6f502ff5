// Figures as inline SVG. These functions escape all text that they are given.
#pragma once

#include <string>
#include <utility>
#include <vector>

#include "lockstep/v1/job_service.pb.h"

namespace lockstep {

struct Series {
  int run = 0;  // Decides the colour.
  std::string name;
  std::vector<std::pair<double, double>> points = {};
};

// Run 0, the reference, is grey.
std::string ColourOfRun(int run);

// Draws a line for each series. If `may_coincide`, later lines are thinner, so that equal ones all
// stay visible.
// Points that are not finite are left out.
std::string LineChart(const std::string& title, const std::string& x_name,
                      const std::vector<Series>& all, bool may_coincide = true);

// Draws the distances of gradients and of parameters side by side, with a row for each tensor and a
// column for each step. The cell of the `first` difference is outlined, if the table has it.
std::string HeatMap(const std::string& title, const v1::Distances& table,
                    const v1::Difference& first);

// Draws a step's loads, with a row for each layer and a column for each expert.
std::string LoadMap(const std::string& title, const v1::StepMetrics& metrics);

}  // namespace lockstep

// Figures as inline SVG. All text that is passed in is escaped.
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

std::string ColourOfRun(int run);

// Later series are thinner, so that equal ones all show. Points that are not finite are left out.
std::string LineChart(const std::string& title, const std::string& x_name,
                      const std::vector<Series>& all);

// Gradients and parameters side by side, with a row for each tensor. It marks `first` if it has it.
std::string HeatMap(const std::string& title, const v1::Distances& table,
                    const v1::Difference& first);

}  // namespace lockstep

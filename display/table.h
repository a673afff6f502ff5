#pragma once

#include <string>
#include <vector>

namespace lockstep {

using Row = std::vector<std::string>;

// Aligns the columns, and leaves out those that are empty below the heading.
std::string Table(const std::vector<Row>& rows);

}  // namespace lockstep

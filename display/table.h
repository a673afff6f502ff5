#pragma once

#include <string>
#include <vector>

namespace lockstep {

using Row = std::vector<std::string>;

// Renders rows, of which the first holds the headings, as aligned text. A column that is empty in
// all other rows is left out.
std::string Table(const std::vector<Row>& rows);

}  // namespace lockstep

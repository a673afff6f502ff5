// An archive lists the conditions on its inputs' sizes under which its graph was traced, as Python
// expressions such as "(L['x'].size()[0] % 2) == 0". For other sizes the model may run other code.
#pragma once

#include <cstdint>
#include <functional>
#include <optional>
#include <string_view>

namespace lockstep {

// Returns the size of a dim of the input with this name, or nothing if there is no such dim.
using SizeOfInput = std::function<std::optional<int64_t>(std::string_view input, int64_t dim)>;

// Evaluates a condition of integer arithmetic, comparisons, `and`, `or`, `not`, `min` and `max`.
// Returns nothing for any other expression.
std::optional<bool> MeetsSizeCondition(std::string_view condition, const SizeOfInput& size_of);

}  // namespace lockstep

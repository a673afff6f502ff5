#include "worker/engine/archive/size_conditions.h"

#include <string>

#include "gtest/gtest.h"

namespace lockstep {
namespace {

// The only input is x, of the shape [6, 5].
std::optional<bool> MeetsForSixRows(const std::string& condition) {
  return MeetsSizeCondition(condition,
                            [](std::string_view input, int64_t dim) -> std::optional<int64_t> {
                              if (input != "x" || dim > 1) return std::nullopt;
                              return dim == 0 ? 6 : 5;
                            });
}

TEST(SizeConditionsTest, TheyAreEvaluatedAsPythonDoes) {
  for (const char* met :
       {"(L['x'].size()[0] % 2) == 0", "L['batch']['x'].size()[1] <= 5", "2 + 3*4 == 14",
        "10 - 3 - 2 == 5", "-7 // 2 == -4", "-7 % 2 == 1", "-2**2 == -4", "7 / 2 > 3",
        "max(1, L['x'].size()[0] // 4) != 6", "min(2, 3) == 2", "not 1 == 2", "0 and 1 or 1"})
    EXPECT_EQ(MeetsForSixRows(met), true) << met;
  for (const char* unmet : {"L['x'].size()[0] > 6", "(L['x'].size()[1] % 2) == 0", "1 and 0"})
    EXPECT_EQ(MeetsForSixRows(unmet), false) << unmet;
}

TEST(SizeConditionsTest, AnythingElseIsNotUnderstood) {
  for (const std::string& other :
       {std::string(), std::string("L['y'].size()[0] == 6"), std::string("L['x'].size()[2] != 1"),
        std::string("L['x'].stride()[0] == 5"), std::string("math.floor(1.5) == 1"),
        std::string("(1 == 1"), std::string("1 == 1)"), std::string("L['x"),
        std::string(100000, '(')})
    EXPECT_EQ(MeetsForSixRows(other), std::nullopt) << other.substr(0, 50);
}

}  // namespace
}  // namespace lockstep

#include "common/errors.h"

#include "tests/common/support.h"

namespace lockstep {
namespace {

TEST(ErrorsTest, OneErrorIsReturnedAsItIs) {
  EXPECT_EQ(AllErrors({absl::OkStatus()}), absl::OkStatus());
  EXPECT_EQ(AllErrors({absl::OkStatus(), BadInput("a"), BadInput("a")}), BadInput("a"));
}

TEST(ErrorsTest, TheListsOfSeveralCollectorsBecomeOne) {
  const absl::Status inner = AllErrors({BadInput("b"), BadInput("c")});
  EXPECT_THAT(AllErrors({BadInput("a"), inner, BadInput("b")}),
              FailsWith(absl::StatusCode::kInvalidArgument, "3 errors:\n  a\n  b\n  c"));
}

TEST(ErrorsTest, ALongListIsCutAndCounted) {
  Errors errors;
  for (int number = 10; number < 20; ++number) errors.Add("error ", number);
  EXPECT_EQ(errors.status(22).message(), "10 errors:\n  error 10\n  error 11\n  and 8 more");
  for (int number = 20; number < 2000; ++number) errors.Add("error ", number);
  EXPECT_THAT(errors.status(), IsRefused("at least 1000 errors:"));
  EXPECT_LT(errors.status().message().size(), 2000);
}

}  // namespace
}  // namespace lockstep

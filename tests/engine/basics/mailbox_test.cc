#include "worker/engine/comm/mailbox.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/ones.h>
#include <ATen/ops/zeros.h>

#include <algorithm>
#include <random>
#include <thread>

#include "gmock/gmock.h"
#include "gtest/gtest.h"

namespace lockstep {
namespace {

using std::chrono_literals::operator""ms;

std::array<std::shared_ptr<Mailbox>, 2> MakeEnds(std::chrono::milliseconds timeout = 30'000ms) {
  const absl::StatusOr<File> file = File::InMemory(std::string(Mailbox::kBytes, '\0'));
  return {std::make_shared<Mailbox>(file.value(), 0, 0, timeout),
          std::make_shared<Mailbox>(file.value(), 0, 1, timeout)};
}

auto FailsWith(const char* text) {
  return testing::ThrowsMessage<c10::Error>(testing::HasSubstr(text));
}

TEST(MailboxTest, EitherEndFinishesAMessageAlone) {
  const auto ends = MakeEnds();
  ASSERT_TRUE(ends[0]->CanAccessPeer() && ends[1]->CanAccessPeer());
  for (const int waiter : {0, 1}) {
    const at::Tensor place = at::zeros({100'000}, at::kLong);
    const std::array waits = {ends[0]->Send(at::arange(100'000)), ends[1]->Receive(place)};
    waits[waiter]();
    EXPECT_TRUE(place.equal(at::arange(100'000))) << waiter;
  }
}

TEST(MailboxTest, MessagesKeepTheirOrderHoweverManyAreUnderWay) {
  const auto ends = MakeEnds();
  const auto message = [](int side, int index) {
    return at::arange(1 + index % 37).add(2 * index + side);
  };
  const auto run = [&](int side) {
    std::mt19937 random(side);
    std::vector<at::Tensor> places;
    std::vector<std::function<void()>> waits;
    const auto wait_for_all = [&] {
      std::ranges::shuffle(waits, random);
      for (const auto& wait : std::exchange(waits, {})) wait();
    };
    for (int i = 0; i < 8000; ++i) {
      waits.push_back(ends[side]->Send(message(side, i)));
      waits.push_back(ends[side]->Receive(places.emplace_back(message(0, i).fill_(-1))));
      if (std::cmp_greater(i, 3 * Mailbox::kMostUnderWay) && random() % 5 == 0) wait_for_all();
    }
    wait_for_all();
    for (int i = 0; i < std::ssize(places); ++i)
      ASSERT_TRUE(places[i].equal(message(1 - side, i))) << i;
  };
  const std::jthread other(run, 1);
  run(0);
}

TEST(MailboxTest, AWaitEndsWithTheOtherEndOrTheTimeout) {
  auto ends = MakeEnds(50ms);
  const auto first = ends[0]->Send(at::ones({3}));
  ends[1]->Receive(at::zeros({3}))();
  const auto second = ends[0]->Send(at::ones({3}));
  EXPECT_THAT(second, FailsWith("did not answer in 50 ms"));
  ends[1] = nullptr;
  EXPECT_THAT(second, FailsWith("has ended"));
  EXPECT_NO_THROW(first());
}

TEST(MailboxTest, SizesThatDifferAreRefused) {
  const auto ends = MakeEnds();
  const at::Tensor place = at::zeros({4});
  const auto received = ends[1]->Receive(place.narrow(0, 0, 3));
  EXPECT_THAT(ends[0]->Send(at::ones({4})), FailsWith("16 bytes"));
  EXPECT_THAT(received, FailsWith("12 bytes"));
  EXPECT_FALSE(place.any().item<bool>());
}

TEST(MailboxTest, OnlyAnAbandonedMessageKeepsItsMemory) {
  const auto ends = MakeEnds();
  const at::Tensor sent = at::ones({3});
  const at::Tensor abandoned = at::zeros({3});
  ends[1]->Receive(abandoned);
  ends[0]->Send(sent)();
  EXPECT_EQ(abandoned.use_count(), 2);
  EXPECT_EQ(sent.use_count(), 1);
}

}  // namespace
}  // namespace lockstep

// Checks that the strict backend catches the mistakes that it exists to catch.
#include <ATen/ops/full.h>

#include "gtest/gtest.h"
#include "tests/engine/ranks.h"

namespace lockstep {
namespace {

TEST(NcclRulesTest, AnOutputIsPoisonedUntilTheWaitAndTheInputIsReadOnlyThen) {
  OnMesh({{"all", 2}}, [](const Mesh& mesh) {
    const at::Tensor values = at::full({3}, 1.0);
    Transfer transfer = mesh.world().Broadcast(values, 0);
    EXPECT_EQ(values.isnan().all().item<bool>(), mesh.rank() == 1);
    if (mesh.rank() == 0) values.fill_(2);
    transfer.Wait();
    EXPECT_EQ(values.sum().item<float>(), 6);
  });
}

TEST(NcclRulesTest, Int16CanBeMovedButNotAdded) {
  OnMesh({{"all", 3}}, [](const Mesh& mesh) {
    const at::Tensor values = at::full({3}, -mesh.rank(), at::kShort);
    mesh.world().AllGather(values).Wait();
    EXPECT_EQ(values.sum().item<int>(), -3);
    mesh.world().Broadcast(values.fill_(mesh.rank()), 2).Wait();
    EXPECT_EQ(values.sum().item<int>(), 6);
    EXPECT_THROW(mesh.world().AllReduce(values).Wait(), CommunicationError);
  });
}

TEST(NcclRulesTest, AnAllToAllMovesInt16AndATransposedTensor) {
  OnMesh({{"all", 2}}, [](const Mesh& mesh) {
    const at::Tensor shorts = at::full({3}, mesh.rank() == 0 ? 7 : 0, at::kShort);
    const at::Tensor reals = at::full({3, 2}, 0.0).t();
    if (mesh.rank() == 1) reals[0].fill_(1);
    mesh.world().AllToAll(/*receive=*/{shorts, reals}, /*send=*/{reals, shorts}).Wait();
    EXPECT_EQ(shorts.sum().item<int>(), 21);
    EXPECT_EQ(reals[0].sum().item<float>(), 3);
    EXPECT_EQ(reals[1].sum().item<float>(), 0);
  });
}

TEST(NcclRulesTest, AGapAWrongSizeAndAnEarlyWriteAreErrors) {
  OnMesh({{"all", 2}}, [](const Mesh& mesh) {
    EXPECT_THROW(mesh.world().AllReduce(at::full({3, 2}, 1.0).select(1, 0)).Wait(),
                 CommunicationError);
    const at::Tensor values = at::full({3}, 1.0);
    Transfer transfer = mesh.world().AllReduce(values);
    values.zero_();
    EXPECT_THROW(transfer.Wait(), CommunicationError);
  });
  OnMesh({{"all", 2}}, [](const Mesh& mesh) {
    EXPECT_THROW(
        mesh.world().AllToAll({2, at::full({3}, 1.0)}, {2, at::full({4}, 1.0)}, at::kFloat).Wait(),
        CommunicationError);
  });
}

}  // namespace
}  // namespace lockstep

#include "worker/engine/checkpoint/checkpoint.h"

#include <ATen/ops/full.h>

#include <mutex>

#include "absl/synchronization/notification.h"
#include "common/formats/manifest.h"
#include "gmock/gmock.h"
#include "tests/engine/training/tied_model.h"
#include "worker/engine/checkpoint/background_writer.h"

namespace lockstep {
namespace {

class CheckpointTest : public testing::Test {
 protected:
  CheckpointTest() {
    v1::Optimizer::AdamW& adamw = *options_.optimizer.mutable_adamw();
    adamw.add_betas(0.9);
    adamw.add_betas(0.99);
    adamw.set_eps(1e-8);
    // The second parameter has no optimizer state in the checkpoint of step 2, and lags after it.
    options_.rules = {{}, {.frozen_steps = 2}, {}};
  }

  // Trains two steps on a mesh and saves them. Returns the weights after two more.
  std::vector<at::Tensor> SaveOn(const MeshSizes& sizes) {
    manifest_.Clear();
    std::mutex mutex;
    std::vector<at::Tensor> later;
    tied::OnSessions(model_, sizes, options_, [&](Session& session, const Mesh& mesh) {
      ASSERT_TRUE(session.Initialise().ok());
      for (const int step : {1, 2}) tied::TrainStep(session, step, 0.01);
      const std::vector<Item> items = InventoryOf(session);
      v1::Checkpoint own;
      EXPECT_TRUE(WriteShards(items, folder_, /*durably=*/false, own).ok());
      if (mesh.rank() == 0) {
        EXPECT_TRUE(DescribeTensors(items, model_, own).ok());
      }
      for (const int step : {3, 4}) tied::TrainStep(session, step, 0.01);
      const std::vector<at::Tensor> weights = tied::WeightsOf(session, mesh);
      const std::scoped_lock lock(mutex);
      manifest_.MergeFrom(own);
      later = weights;
    });
    return later;
  }

  absl::Status RestoreInto(Session& session) const {
    const auto open = [this](int index) -> absl::StatusOr<InputFile> {
      const Path path = folder_ / manifest_.shards(index).digest();
      absl::StatusOr<File> file = File::OpenToRead(path);
      if (!file.ok()) return file.status();
      return InputFile{path, std::make_shared<const File>(*std::move(file))};
    };
    return Restore(manifest_, open, model_, session);
  }

  std::string RefusalOfRestore() const {
    std::string message;
    tied::OnSessions(model_, {}, options_, [&](Session& session, const Mesh&) {
      message = RestoreInto(session).message();
    });
    return message;
  }

  const Model model_ = tied::MakeModel();
  const Path folder_ = testing::TempDir() + RandomHex();
  Session::Options options_;
  v1::Checkpoint manifest_;
};

TEST_F(CheckpointTest, AnyMeshGoesOnFromAnyOtherWithTheSameBits) {
  const std::vector<MeshSizes> meshes = {
      {}, {.shard = 3, .tensor = 2}, {.pipeline = 2, .replicate = 2}};
  for (size_t from = 0; from < meshes.size(); ++from) {
    const std::vector<at::Tensor> wanted = SaveOn(meshes[from]);
    tied::OnSessions(model_, meshes[(from + 1) % meshes.size()], options_,
                     [&](Session& session, const Mesh& mesh) {
                       ASSERT_EQ(RestoreInto(session), absl::OkStatus());
                       for (const int step : {3, 4}) tied::TrainStep(session, step, 0.01);
                       const std::vector<at::Tensor> weights = tied::WeightsOf(session, mesh);
                       for (size_t i = 0; i < weights.size(); ++i)
                         EXPECT_TRUE(weights[i].equal(wanted[i])) << from << ", " << i;
                     });
  }
}

TEST_F(CheckpointTest, HoldsEachElementOnceAndKeepsTheModelApartFromTheOptimizer) {
  SaveOn({.pipeline = 2, .replicate = 3});
  std::map<std::string, int64_t> stored;
  for (const v1::Checkpoint::Shard& shard : manifest_.shards()) {
    std::set<bool> is_optimizer_state;
    for (const v1::Checkpoint::Piece& piece : shard.pieces()) {
      stored[piece.tensor()] += piece.length();
      is_optimizer_state.insert(piece.tensor().find('@') != std::string::npos);
    }
    EXPECT_EQ(is_optimizer_state.size(), 1);
  }
  const std::map<std::string, int64_t> wanted = {{"shared.weight", 400},
                                                 {"shared.weight@exp_avg", 400},
                                                 {"shared.weight@exp_avg_sq", 400},
                                                 {"up.weight", 740},
                                                 {"down.weight", 740},
                                                 {"down.weight@exp_avg", 740},
                                                 {"down.weight@exp_avg_sq", 740}};
  EXPECT_EQ(stored, wanted);
}

TEST_F(CheckpointTest, WhatIsMissingOrFromALaterReleaseIsRefused) {
  SaveOn({.shard = 2});
  const v1::Checkpoint sound = manifest_;
  ASSERT_EQ(RefusalOfRestore(), "");

  options_.optimizer.mutable_adamw()->set_amsgrad(true);
  EXPECT_THAT(RefusalOfRestore(), testing::HasSubstr("no shared.weight@max_exp_avg_sq"));
  options_.optimizer.mutable_adamw()->set_amsgrad(false);

  manifest_.set_format_version(sound.format_version() + 1);
  EXPECT_THAT(RefusalOfRestore(), testing::HasSubstr("version"));

  manifest_ = sound;
  const std::string lost = manifest_.shards().rbegin()->pieces(0).tensor();
  manifest_.mutable_shards()->rbegin()->mutable_pieces()->DeleteSubrange(0, 1);
  EXPECT_THAT(RefusalOfRestore(), testing::HasSubstr(lost));

  manifest_ = sound;
  std::filesystem::remove(folder_ / sound.shards(0).digest());
  EXPECT_THAT(RefusalOfRestore(), testing::HasSubstr(sound.shards(0).digest()));
}

TEST(BackgroundWriterTest, WritesSnapshotsInOrderAndStopsAtTheFirstFailure) {
  const at::Tensor live = at::full({3}, 0.0F);
  const std::vector<Item> items = {{Item::kParameter, "weight", nullptr, {{0, live}}}};
  absl::Notification may_write;
  std::vector<float> written;
  const auto write = [&](const std::vector<Item>& snapshot) {
    may_write.WaitForNotification();
    written.push_back(snapshot[0].share[0].values[0].item<float>());
    return written.size() < 3 ? absl::OkStatus() : absl::DataLossError("the disk is full");
  };
  BackgroundWriter writer;
  for (int snapshot = 0; snapshot < 4; ++snapshot) {
    EXPECT_TRUE(writer.AwaitRoom(absl::ZeroDuration()).value());
    writer.Add(items, write);
    live.add_(1);
  }
  EXPECT_FALSE(writer.AwaitRoom(absl::ZeroDuration()).value());
  may_write.Notify();
  EXPECT_EQ(writer.AwaitIdle(absl::Minutes(1)).status().message(), "the disk is full");
  EXPECT_THAT(written, testing::ElementsAre(0, 1, 2));
}

}  // namespace
}  // namespace lockstep

#include <zip.h>

#include "absl/strings/str_cat.h"
#include "common/formats/image_folder.h"
#include "common/formats/manifest.h"
#include "common/formats/model_folder.h"
#include "common/formats/safetensors.h"
#include "common/formats/stripe.h"
#include "common/io/json.h"
#include "tests/common/support.h"

namespace lockstep {
namespace {

// A safetensors file as its specification lays it out, with zeros for the tensors' bytes.
std::string SafetensorsBytes(const std::string& header, size_t data_bytes) {
  std::string bytes;
  for (int shift = 0; shift < 64; shift += 8) bytes += static_cast<char>(header.size() >> shift);
  return bytes + header + std::string(data_bytes, '\0');
}

absl::StatusOr<StoredTensors> HeaderOf(const std::string& bytes) {
  return ReadSafetensorsHeader(File::InMemory(bytes).value());
}

TEST(SafetensorsTest, ReadsTheSpecifiedLayout) {
  const std::string header = R"({"__metadata__": {"format": "pt"},
    "w": {"dtype": "BF16", "shape": [2, 3], "data_offsets": [8, 20]},
    "scalar": {"dtype": "I64", "shape": [], "data_offsets": [0, 8]},
    "empty": {"dtype": "F32", "shape": [0, 5], "data_offsets": [20, 20]}})";
  const StoredTensors tensors = HeaderOf(SafetensorsBytes(header, 20)).value();
  ASSERT_EQ(tensors.size(), 3);
  EXPECT_EQ(tensors.at("w").dtype, "BF16");
  EXPECT_THAT(tensors.at("w").shape, ElementsAre(2, 3));
  EXPECT_EQ(tensors.at("w").offset, 8 + header.size() + 8);
  EXPECT_EQ(tensors.at("scalar").bytes(), 8);
  EXPECT_EQ(tensors.at("empty").bytes(), 0);
}

TEST(SafetensorsTest, WritesTheSpecifiedLayout) {
  StoredTensors tensors = {{"b", {"F32", {2, 3}}}, {"a", {"U8", {5}}}};
  const std::string bytes = LayOutSafetensors(tensors);
  EXPECT_EQ(bytes, SafetensorsBytes(bytes.substr(8), 0));
  EXPECT_EQ(bytes.size() % 8, 0);
  EXPECT_EQ(Json::parse(bytes.substr(8)).dump(), Json::parse(R"({"__metadata__": {"format": "pt"},
    "a": {"dtype": "U8", "shape": [5], "data_offsets": [0, 5]},
    "b": {"dtype": "F32", "shape": [2, 3], "data_offsets": [5, 29]}})")
                                                     .dump());
  EXPECT_EQ(tensors.at("b").offset, bytes.size() + 5);
}

TEST(SafetensorsTest, RefusesAWrongFileWithTheCause) {
  const auto with_entry = [](const char* entry, size_t data_bytes = 8) {
    return SafetensorsBytes(absl::StrCat(R"({"w": )", entry, "}"), data_bytes);
  };
  const char* good = R"({"dtype": "F32", "shape": [2], "data_offsets": [0, 8]})";
  ASSERT_EQ(HeaderOf(with_entry(good)).status(), absl::OkStatus());
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "is empty or truncated"},
      {"version https://git-lfs.github.com/spec/v1\n", "git lfs pull"},
      {"<!doctype html>", "is not a safetensors file"},
      {with_entry(good).substr(0, 20), "truncated within its header"},
      {with_entry(good, 5), "tensor w: ends 3 bytes past the end"},
      {with_entry(good, 9), "has 1 byte after its last tensor"},
      {with_entry(R"({"dtype": "F32", "shape": [1], "data_offsets": [4, 8]})"), "begin at 4"},
      {SafetensorsBytes(absl::StrCat(R"({"v": )", good, R"(, "w": )", good, "}"), 8),
       "w: its data_offsets begin at 0, but the tensors before it end at 8"},
      {SafetensorsBytes("[]", 0), "expected a JSON object"},
      {with_entry("3"), "has no dtype"},
      {with_entry(R"({"dtype": "F32", "data_offsets": [0, 8]})"), "has no list `shape`"},
      {with_entry(R"({"dtype": "F4", "shape": [2], "data_offsets": [0, 1]})"),
       "unsupported dtype F4"},
      {with_entry(R"({"dtype": "F32", "shape": [-2], "data_offsets": [0, 8]})"), "whole numbers"},
      {with_entry(R"({"dtype": "F32", "shape": [3], "data_offsets": [0, 8]})"), "the 12 bytes"},
      {with_entry(R"({"dtype": "F32", "shape": [2], "data_offsets": [8]})"), "do not span"},
      {with_entry(R"({"dtype": "F32", "shape": [4294967296, 4294967296], "data_offsets": [0, 0]})"),
       "impossible shape"},
  };
  for (const auto& [bytes, words] : cases) EXPECT_THAT(HeaderOf(bytes).status(), IsRefused(words));
}

// Each stripe is columns [begin, begin + width) of a matrix with three rows.
TEST(StripeTest, AgreesWithPickingColumnsOneByOne) {
  for (const Stripe stripe : {Stripe{5, 0, 2}, {5, 2, 3}, {5, 4, 1}, {5, 0, 5}}) {
    std::vector<int64_t> picked;
    for (int64_t index = 0; index < 15; ++index) {
      ASSERT_EQ(stripe.Before(index), std::ssize(picked));
      if (index % 5 >= stripe.begin && index % 5 < stripe.begin + stripe.width)
        picked.push_back(index);
    }
    for (int64_t first = 0; first <= std::ssize(picked); ++first) {
      for (int64_t end = first; end <= std::ssize(picked); ++end) {
        std::vector<int64_t> spanned;
        for (const Stripe::Span span : stripe.Spans(first, end - first)) {
          ASSERT_EQ(span.in_slice, first + std::ssize(spanned));
          for (int64_t i = 0; i < span.length; ++i) spanned.push_back(span.in_tensor + i);
        }
        ASSERT_EQ(spanned, std::vector(picked.begin() + first, picked.begin() + end));
      }
    }
  }
}

// A manifest of one 3 × 4 tensor, with a shard for each of `pieces`.
v1::Checkpoint ManifestWith(const std::vector<std::string>& pieces) {
  auto manifest = Proto<v1::Checkpoint>(
      R"(format_version: 1 tensors { name: "w" dtype: "F32" shape: [3, 4] })");
  for (const std::string& piece : pieces) {
    v1::Checkpoint::Shard& shard = *manifest.add_shards();
    shard.set_digest(std::string(64, 'a'));
    *shard.add_pieces() = Proto<v1::Checkpoint::Piece>("tensor: 'w' " + piece);
  }
  return manifest;
}

constexpr char kFirstColumn[] = "stripe { period: 4 begin: 0 width: 1 } length: 3";

TEST(ManifestTest, AcceptsPiecesThatCoverATensorInAnyOrder) {
  EXPECT_EQ(CheckManifest(ManifestWith({"length: 12"})), absl::OkStatus());
  EXPECT_EQ(CheckManifest(ManifestWith({"offset: 5 length: 7", "length: 5"})), absl::OkStatus());
  EXPECT_EQ(CheckManifest(
                ManifestWith({"stripe { period: 4 begin: 1 width: 3 } offset: 4 length: 5",
                              kFirstColumn, "stripe { period: 4 begin: 1 width: 3 } length: 4"})),
            absl::OkStatus());
  EXPECT_EQ(TensorBytes(ManifestWith({})), 48);
}

TEST(ManifestTest, RefusesGapsAndOverlaps) {
  const std::vector<std::vector<std::string>> cases = {
      {},
      {"length: 11"},
      {"length: 13"},
      {"length: 12", "length: 12"},
      {"length: 5", "offset: 6 length: 6"},
      {"length: 7", "offset: 5 length: 5"},
      {kFirstColumn},
      {kFirstColumn, "stripe { period: 4 begin: 2 width: 2 } length: 6"},
      {kFirstColumn, "stripe { period: 2 begin: 1 width: 1 } length: 6"},
      {"stripe { period: 0 width: 4 } length: 12"},
      {"stripe { period: 5 width: 5 } length: 10"},
  };
  for (const std::vector<std::string>& pieces : cases) {
    EXPECT_THAT(CheckManifest(ManifestWith(pieces)),
                FailsWith(absl::StatusCode::kDataLoss, "cover w exactly once"))
        << testing::PrintToString(pieces);
  }
}

TEST(ManifestTest, SpansFillAFileTensorFromWithinTheModel) {
  const auto check = [](const std::string& spans) {
    v1::Checkpoint manifest = ManifestWith({"length: 12"});
    manifest.mutable_tensors(0)->set_in_model(true);
    *manifest.add_file_tensors() = Proto<v1::Checkpoint::FileTensor>("name: 'f' shape: 6 " + spans);
    return CheckManifest(manifest);
  };
  EXPECT_EQ(check("spans { tensor: 'w' offset: 8 length: 4 } spans { tensor: 'w' length: 2 }"),
            absl::OkStatus());
  for (const char* spans :
       {"", "spans { tensor: 'w' length: 5 }", "spans { tensor: 'w' length: 7 }",
        "spans { tensor: 'w' offset: 7 length: 6 }", "spans { tensor: 'w' offset: -1 length: 6 }",
        "spans { tensor: 'v' length: 6 }"})
    EXPECT_THAT(check(spans), FailsWith(absl::StatusCode::kDataLoss, "do not fill f")) << spans;
}

TEST(ManifestTest, RefusesALaterVersionAWrongDigestAndAStrayPiece) {
  v1::Checkpoint manifest = ManifestWith({"length: 12", "length: 1"});
  manifest.mutable_shards(1)->mutable_pieces(0)->set_tensor("stray");
  EXPECT_THAT(CheckManifest(manifest), FailsWith(absl::StatusCode::kDataLoss, "stray"));
  manifest.mutable_shards(0)->set_digest("../beside");
  EXPECT_THAT(CheckManifest(manifest), IsRefused("a digest is"));
  manifest.set_format_version(3);
  EXPECT_THAT(CheckManifest(manifest),
              FailsWith(absl::StatusCode::kFailedPrecondition, "upgrade Lockstep"));
}

// A frozen 3 × 4 weight `w` in two extents, and an adapter of rank 2 for it.
v1::Checkpoint AdapterManifest() {
  auto manifest = Proto<v1::Checkpoint>(R"(
      format_version: 2
      tensors { name: "a" dtype: "F32" shape: [2, 4] in_model: true }
      tensors { name: "b" dtype: "F32" shape: [3, 2] in_model: true }
      shards { pieces { tensor: "a" length: 8 } pieces { tensor: "b" length: 6 } }
      frozen_tensors {
        tensor { name: "w" dtype: "F32" shape: [3, 4] in_model: true }
        extents { path: "model" member: "1" offset: 80 elements: 5 dtype: "BF16" }
        extents { path: "model" member: "2" offset: 80 elements: 7 dtype: "F32" }
      }
      file_tensors { name: "f" shape: 6 spans { tensor: "w" offset: 6 length: 6 } }
      adapter { layers { weight: "w" a: "a" b: "b" } peft_names { key: "A" value: "a" } })");
  manifest.mutable_shards(0)->set_digest(std::string(64, 'a'));
  return manifest;
}

absl::Status CheckChanged(absl::FunctionRef<void(v1::Checkpoint&)> change) {
  v1::Checkpoint manifest = AdapterManifest();
  change(manifest);
  return CheckManifest(manifest);
}

auto IsDamaged(const std::string& words) { return FailsWith(absl::StatusCode::kDataLoss, words); }

TEST(ManifestTest, AnAdapterAndFrozenTensorsBelongToVersionTwo) {
  EXPECT_EQ(CheckManifest(AdapterManifest()), absl::OkStatus());
  EXPECT_EQ(TensorBytes(AdapterManifest()), 56);
  EXPECT_THAT(CheckChanged([](auto& one) { one.clear_adapter(); }), IsDamaged("no adapter"));
  EXPECT_THAT(CheckChanged([](auto& one) { one.set_format_version(1); }), IsDamaged("an adapter"));
  v1::Checkpoint plain = ManifestWith({"length: 12"});
  plain.add_frozen_tensors();
  EXPECT_THAT(CheckManifest(plain), IsDamaged("frozen tensors"));
}

TEST(ManifestTest, ExtentsFillTheirTensor) {
  for (const char* change :
       {"elements: 4", "elements: 6", "elements: -5", "offset: -1", "dtype: 'F8'"}) {
    v1::Checkpoint manifest = AdapterManifest();
    manifest.mutable_frozen_tensors(0)->mutable_extents(0)->MergeFrom(
        Proto<v1::Checkpoint::FrozenTensor::Extent>(change));
    EXPECT_THAT(CheckManifest(manifest), IsDamaged("extents do not fill w")) << change;
  }
  EXPECT_THAT(CheckChanged([](auto& one) { one.mutable_frozen_tensors(0)->clear_extents(); }),
              IsDamaged("extents do not fill w"));
  EXPECT_THAT(
      CheckChanged([](auto& one) { one.add_frozen_tensors()->mutable_tensor()->set_name("a"); }),
      IsDamaged("lists a twice"));
}

TEST(ManifestTest, AnAdapterFitsTheTensorsThatItNames) {
  for (const char* change : {"weight: 'v'", "a: 'v'", "a: 'b'", "b: 'w'", "is_transposed: true"}) {
    v1::Checkpoint manifest = AdapterManifest();
    manifest.mutable_adapter()->mutable_layers(0)->MergeFrom(
        Proto<v1::Checkpoint::Adapter::Layer>(change));
    EXPECT_THAT(CheckManifest(manifest), IsDamaged("adapter does not fit")) << change;
  }
  EXPECT_THAT(CheckChanged([](auto& one) { one.mutable_tensors(0)->set_dtype("F64"); }),
              IsDamaged("adapter does not fit w"));
  EXPECT_THAT(
      CheckChanged([](auto& one) { (*one.mutable_adapter()->mutable_peft_names())["W"] = "w"; }),
      IsDamaged("lacks its adapter's w"));
  v1::Checkpoint turned = AdapterManifest();
  turned.mutable_frozen_tensors(0)->mutable_tensor()->mutable_shape()->SwapElements(0, 1);
  turned.mutable_adapter()->mutable_layers(0)->set_is_transposed(true);
  EXPECT_EQ(CheckManifest(turned), absl::OkStatus());
}

using ModelFolderTest = FolderTest;

TEST_F(ModelFolderTest, OnlyTheConfigCompanionsAndSafetensorsTravel) {
  for (const char* name : {"config.json", "tokenizer.json", "model-00001-of-00002.safetensors",
                           "model.safetensors.index.json", "pytorch_model.bin", "README.md"})
    Put(name);
  Put("model.safetensors.index.json",
      R"({"weight_map": {"w": "model-00001-of-00002.safetensors"}})");
  Put("model-00001-of-00009.safetensors");
  EXPECT_THAT(ListModelFolder(folder_, /*with_weights=*/false).value(),
              UnorderedElementsAre("config.json", "tokenizer.json"));
  EXPECT_THAT(
      ListModelFolder(folder_, /*with_weights=*/true).value(),
      UnorderedElementsAre("config.json", "tokenizer.json", "model-00001-of-00002.safetensors",
                           "model.safetensors.index.json"));
}

TEST(CompanionTest, NoCompanionLiesOutsideItsFolder) {
  for (const char* name : {"vocab.txt", "o200k.tiktoken", "additional_chat_templates/tools.jinja"})
    EXPECT_TRUE(IsCompanion(name)) << name;
  for (const char* name : {"../a.jinja", "/a.model", "additional_chat_templates/../../a.jinja",
                           "LICENSE/../../a", "tokenizer.model.stale", "adapter_config.json"})
    EXPECT_FALSE(IsCompanion(name)) << name;
}

TEST_F(ModelFolderTest, AShardedExportNeedsAShardBesideItsManifest) {
  Put("checkpoint.json");
  EXPECT_THAT(ListWeights(folder_).status(), IsRefused("has no model.safetensors"));
  Put("model.safetensors");
  EXPECT_THAT(ListWeights(folder_).value(), ElementsAre("model.safetensors"));
  Put("shard-00000.safetensors");
  EXPECT_THAT(ListWeights(folder_).value(),
              UnorderedElementsAre("checkpoint.json", "shard-00000.safetensors"));
}

class ImageFolderTest : public FolderTest {
 protected:
  absl::StatusOr<File> Pack(const char* name, const Path& bounds = {}) {
    return PackImages(folder_ / name, bounds, [] { return true; }, warnings_);
  }

  std::vector<std::string> warnings_;
};

TEST_F(ImageFolderTest, PacksTheImagesOfEachClassInOrder) {
  for (const char* name : {"dog/b.PNG", "cat/deep/a.jpeg", "cat/.hidden.png", "__MACOSX/cat/a.png",
                           "cat/notes.txt", "loose.png", "dog/c.webp", "dog/d.tif", "dog/e.TIF",
                           "dog/._b.PNG", ".DS_Store", ".old/a.png"})
    Put(Path("photos") / name, name);
  const File pack = Pack("photos").value();
  const std::unique_ptr<zip_t, decltype(&zip_discard)> archive(
      zip_open(pack.Alias().c_str(), ZIP_RDONLY, nullptr), zip_discard);
  ASSERT_NE(archive, nullptr);
  std::vector<std::string> names;
  for (zip_int64_t i = 0; i < zip_get_num_entries(archive.get(), 0); ++i)
    names.emplace_back(zip_get_name(archive.get(), i, 0));
  EXPECT_THAT(names,
              ElementsAre("images/cat/deep/a.jpeg", "images/dog/b.PNG", "images/dog/c.webp"));
  EXPECT_THAT(warnings_, ElementsAre(HasSubstr("left out 4 files (2 .tif, 1 .png, 1 .txt)"),
                                     HasSubstr("left out what is hidden: .old, cat/.hidden.png")));
}

TEST_F(ImageFolderTest, TheBytesDependOnNeitherTimesNorPermissions) {
  Put("one/cat/a.png", "pixels");
  const Path copy = Put("two/cat/a.png", "pixels");
  last_write_time(copy, last_write_time(copy) - std::chrono::hours(1000));
  permissions(copy, std::filesystem::perms::owner_read);
  EXPECT_EQ(Pack("one")->ReadAll(1000).value(), Pack("two")->ReadAll(1000).value());
}

TEST_F(ImageFolderTest, RefusesAWrongFolder) {
  EXPECT_THAT(Pack("none").status(), IsRefused("cannot read the folder"));
  Put("flat/a.png");
  EXPECT_THAT(Pack("flat").status(), IsRefused("has no folder of images"));
  Put("empty/cat/notes.txt");
  Put("empty/dog/a.bmp");
  create_symlink("nowhere", Put("empty/owl/a.png").parent_path() / "b.png");
  for (const char* fault :
       {"3 errors", "cat has no JPEG, PNG or WebP file", "dog has no JPEG", "owl/b.png"})
    EXPECT_THAT(Pack("empty").status(), IsRefused(fault));
  create_directory_symlink(folder_ / "cycle/cat", Put("cycle/cat/a.png").parent_path() / "again");
  EXPECT_THAT(Pack("cycle").status(), IsRefused("nested more than 16 deep"));
  create_symlink(folder_ / "flat/a.png", Put("linked/cat/a.png").parent_path() / "b.png");
  EXPECT_EQ(Pack("linked").status(), absl::OkStatus());
  EXPECT_THAT(Pack("linked", folder_ / "linked").status(), IsRefused("leads out of"));
}

}  // namespace
}  // namespace lockstep

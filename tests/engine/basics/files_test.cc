// The readers of .npy, safetensors and zip files, and of sharded exports.
#include <zip.h>

#include <map>
#include <numeric>
#include <string>

#include "absl/strings/str_replace.h"
#include "gtest/gtest.h"
#include "tests/engine/basics/test_files.h"
#include "worker/engine/files/array.h"
#include "worker/engine/files/npy.h"
#include "worker/engine/files/sharded.h"
#include "worker/engine/files/zip.h"

namespace lockstep {
namespace {

InputFile InputOf(std::string_view content) {
  return {"input", std::make_shared<const File>(File::InMemory(content).value())};
}

TEST(InputsTest, AFileIsFoundAndNamedAsTheUserWroteIt) {
  Inputs inputs;
  AddInput(inputs, "model", R"({"layers": 2})", "config.json");
  AddInput(inputs, "model", "{", "broken.json");
  EXPECT_EQ(inputs.Open("model", "config.json").value().ReadJson().value()["layers"], 2);
  EXPECT_THAT(inputs.Open("model", "broken.json").value().ReadJson().status(),
              IsRefusal("model/broken.json: "));
  EXPECT_FALSE(inputs.Has("model", "other.json"));
  EXPECT_THAT(inputs.Open("model", "other.json").status(),
              IsRefusal("model/other.json is missing"));
}

TEST(NpyTest, EveryIntegerTypeAndFormatVersionIsRead) {
  // All bits set are -1 in a signed type, and the largest number in an unsigned one.
  const std::map<std::string, int64_t> all_ones = {
      {"|i1", -1},   {"<i2", -1},     {"<i4", -1},        {"<i8", -1},
      {"|u1", 0xFF}, {"<u2", 0xFFFF}, {"<u4", 0xFFFFFFFF}};
  for (const auto& [descr, wanted] : all_ones) {
    for (const int version : {1, 2, 3}) {
      const InputFile input =
          InputOf(NpyFile(descr, "(4,)", LittleEndian({5, 6, -1, 8}, descr[2] - '0'), version));
      const Array array = {input, ReadNpyHeader(*input.file).value()};
      EXPECT_EQ(array.stored.shape, Integers{4});
      EXPECT_EQ(IntegersOf(array.Read(1, 2).value()), Integers({6, wanted})) << descr << version;
    }
  }
}

TEST(NpyTest, AWrongFileIsRefusedWithTheCause) {
  const std::string two = LittleEndian({1, 2}, 4);
  const std::vector<std::pair<std::string, std::string>> cases = {
      {"", "not a .npy file"},
      {"1 2 3 4 5 6 7 8", "not a .npy file"},
      {NpyFile("<i4", "(2,)", two, 4), "format is 4"},
      {NpyFile("<i4", "(2,)", two).substr(0, 40), "header is truncated"},
      {NpyFile("<f4", "(2,)", two), "its dtype is '<f4'"},
      {NpyFile(">i4", "(2,)", two), "save little-endian integers"},
      {NpyFile("!i4", "(2,)", two), "its dtype is '!i4'"},
      {NpyFile("", "(2,)", two), "names no plain dtype"},
      {"PK\3\4 and so on", "numpy.savez"},
      {NpyFile("<i4", "(1, 2)", two), "its shape is [1, 2]"},
      {NpyFile("<i4", "()", two), "its shape is []"},
      {NpyFile("<i4", "(two,)", two), "its shape is damaged"},
      {NpyFile("<i4", "(3,)", two), "12 bytes of data, but 8 follow; it is truncated"},
      {NpyFile("<i4", "(1,)", two), "save one array to a file"}};
  for (const auto& [content, message] : cases)
    EXPECT_THAT(ReadNpyHeader(*InputOf(content).file).status(), IsRefusal(message));
}

TEST(ArrayTest, ARangeOfASafetensorsEntryKeepsItsDtype) {
  // In bf16, 0x3F80 is 1, 0x4000 is 2 and 0xC040 is -3.
  const auto arrays =
      OpenSafetensors(
          InputOf(SafetensorsFile(
              {{"flags", "BOOL", {3}, LittleEndian({0, 1, 2}, 1)},
               {"reals", "BF16", {2, 2}, LittleEndian({0, 0x3F80, 0x4000, 0xC040}, 2)}})))
          .value();
  const at::Tensor reals = arrays.at("reals").Read(1, 3).value();
  EXPECT_EQ(reals.scalar_type(), at::kBFloat16);
  EXPECT_EQ(IntegersOf(reals), Integers({1, 2, -3}));
  const at::Tensor flags = arrays.at("flags").Read(0, 3).value();
  EXPECT_EQ(flags.scalar_type(), at::kBool);
  EXPECT_EQ(IntegersOf(flags.view(at::kByte)), Integers({0, 1, 1}));
}

TEST(ArrayTest, EachByteOfASafetensorsFileBelongsToOneTensor) {
  const std::string file =
      SafetensorsFile({{"a", "U8", {2}, "12"}, {"b", "U8", {2}, "34"}, {"none", "U8", {0}, ""}});
  EXPECT_EQ(OpenSafetensors(InputOf(file)).status(), absl::OkStatus());
  EXPECT_THAT(OpenSafetensors(InputOf(file + "567")).status(),
              IsRefusal("input: has 3 bytes after its last tensor"));
  EXPECT_THAT(OpenSafetensors(InputOf(absl::StrReplaceAll(file, {{"[2,4]", "[1,3]"}}))).status(),
              IsRefusal("begin at 1, but the tensors before it end at 2"));
  EXPECT_THAT(OpenSafetensors(InputOf(absl::StrReplaceAll(file, {{"\"a\"", "\"b\""}}))).status(),
              IsRefusal("begin at 2, but the tensors before it end at 0"));
}

TEST(ArrayTest, ADtypeThatCannotBeStoredIsRefused) {
  EXPECT_THAT(ScalarTypeOf("F8_E4M3").status(), IsRefusal("F8_E4M3 cannot be read"));
  EXPECT_THAT(DtypeName(at::kComplexFloat).status(), IsRefusal("ComplexFloat"));
}

std::string ZipFile(const std::map<std::string, std::string>& entries, int method = ZIP_CM_STORE) {
  const Path path = NewTestPath();
  zip_t* archive = zip_open(path.c_str(), ZIP_CREATE, nullptr);
  for (const auto& [name, content] : entries) {
    zip_source_t* source = zip_source_buffer(archive, content.data(), content.size(), 0);
    zip_set_file_compression(archive, zip_file_add(archive, name.c_str(), source, 0), method, 0);
  }
  EXPECT_EQ(zip_close(archive), 0);
  return ReadFile(path, 1 << 20).value();
}

absl::StatusOr<Zip> OpenZip(std::string_view content) {
  return Zip::Open(InputOf(content).file, "the writer");
}

TEST(ZipTest, EntriesAreNamedWithinTheTopFolderAndReadInRanges) {
  const Zip archive = OpenZip(ZipFile({{"top/a.json", R"({"b": 1})"},
                                       {"top/data/digits", "0123456789"},
                                       {"top/empty", ""},
                                       {"unrelated/c", "c"}}))
                          .value();
  EXPECT_THAT(archive.Names(), testing::ElementsAre("a.json", "data/digits", "empty"));
  EXPECT_THAT(archive.NamesOutsideTopFolder(), testing::ElementsAre("unrelated/c"));
  EXPECT_TRUE(archive.Has("empty"));
  EXPECT_FALSE(archive.Has("c"));
  EXPECT_EQ(archive.ReadJson("a.json").value()["b"], 1);
  EXPECT_EQ(archive.ReadAll("empty").value(), "");
  EXPECT_EQ(archive.Size("data/digits").value(), 10);
  std::string range(4, ' ');
  ASSERT_TRUE(archive.ReadAt("data/digits", 3, 4, range.data()).ok());
  EXPECT_EQ(range, "3456");
  EXPECT_THAT(archive.ReadAt("data/digits", 8, 4, range.data()), IsRefusal("damaged"));
  EXPECT_THAT(archive.ReadAll("c").status(), IsRefusal("it lacks c"));
}

TEST(ZipTest, ACompressedOrTruncatedFileIsRefusedWithAdvice) {
  const std::string content = ZipFile({{"top/a", std::string(999, 'a')}}, ZIP_CM_DEFLATE);
  EXPECT_THAT(OpenZip(content).value().ReadAll("a").status(),
              IsRefusal("a is compressed; give the file as the writer wrote it"));
  EXPECT_THAT(OpenZip(content.substr(0, content.size() / 2)).status(),
              IsRefusal("truncated, or not a zip file; write it with the writer"));
}

// The weight `w` is 3 × 4, and each element holds its own index. Shard 0 has its first column.
// Shards 1 and 2 divide the slice of the other three columns in the middle of a row.
constexpr char kThreeShards[] = R"({
  "format_version": 1,
  "tensors": [{"name": "w", "dtype": "I32", "shape": [3, 4], "in_model": true},
              {"name": "moment", "dtype": "I32", "shape": [2]}],
  "shards": [
    {"digest": "DIGEST", "pieces": [
      {"tensor": "w", "length": 3, "stripe": {"period": 4, "begin": 0, "width": 1}},
      {"tensor": "moment", "length": 2}]},
    {"digest": "DIGEST", "pieces": [
      {"tensor": "w", "length": 4, "stripe": {"period": 4, "begin": 1, "width": 3}}]},
    {"digest": "DIGEST", "pieces": [
      {"tensor": "w", "offset": 4, "length": 5, "stripe": {"period": 4, "begin": 1, "width": 3}}]}]
})";

SafetensorsEntry PieceEntry(const std::string& name, const Integers& values) {
  return {name, "I32", {std::ssize(values)}, LittleEndian(values, 4)};
}

// `changes` is a JSON merge patch to the manifest.
Inputs ShardedExport(std::string_view changes = "{}") {
  Json manifest =
      Json::parse(absl::StrReplaceAll(kThreeShards, {{"DIGEST", std::string(64, '0')}}));
  manifest.merge_patch(Json::parse(changes));
  Inputs inputs;
  AddInput(inputs, "export", manifest.dump(), "checkpoint.json");
  AddInput(inputs, "export",
           SafetensorsFile({PieceEntry("w", {0, 4, 8}), PieceEntry("moment", {70, 71})}),
           "shard-00000.safetensors");
  AddInput(inputs, "export", SafetensorsFile({PieceEntry("w", {1, 2, 3, 5})}),
           "shard-00001.safetensors");
  AddInput(inputs, "export", SafetensorsFile({PieceEntry("w", {6, 7, 9, 10, 11})}),
           "shard-00002.safetensors");
  return inputs;
}

TEST(ShardedTest, EveryRangeOfAWeightIsAssembledFromItsPieces) {
  const auto tensors = OpenSharded(ShardedExport(), "export").value();
  ASSERT_THAT(tensors, testing::ElementsAre(testing::Key("w")));
  EXPECT_EQ(tensors.at("w").stored.shape, Integers({3, 4}));
  for (int first = 0; first <= 12; ++first) {
    for (int count = 0; first + count <= 12; ++count) {
      Integers wanted(count);
      std::iota(wanted.begin(), wanted.end(), first);
      EXPECT_EQ(IntegersOf(tensors.at("w").read(first, count).value()), wanted);
    }
  }
}

TEST(ShardedTest, ACheckpointOpensAShardOnceAndOnlyWhenItIsNeeded) {
  v1::Checkpoint manifest;
  v1::Checkpoint::Tensor& tensor = *manifest.add_tensors();
  tensor.set_name("moment");
  tensor.set_dtype("I32");
  tensor.add_shape(3);
  for (int shard = 0; shard < 3; ++shard) {
    v1::Checkpoint::Piece& piece = *manifest.add_shards()->add_pieces();
    piece.set_tensor("moment");
    piece.set_offset(shard);
    piece.set_length(1);
  }
  Integers opened;
  const auto tensors = OpenCheckpoint(manifest, [&](int shard) {
    opened.push_back(shard);
    return InputOf(SafetensorsFile({PieceEntry("moment", {70 + shard})}));
  });
  EXPECT_EQ(IntegersOf(tensors.at("moment").read(2, 1).value()), Integers{72});
  EXPECT_EQ(IntegersOf(tensors.at("moment").read(1, 2).value()), Integers({71, 72}));
  EXPECT_EQ(opened, Integers({2, 1}));
}

TEST(ShardedTest, AWrongPieceIsFoundBeforeAnyRead) {
  for (const SafetensorsEntry& entry :
       {PieceEntry("other", {1, 2, 3, 5}), PieceEntry("w", {1, 2, 3}),
        SafetensorsEntry{"w", "I16", {4}, LittleEndian({1, 2, 3, 5}, 2)}}) {
    Inputs inputs = ShardedExport();
    AddInput(inputs, "export", SafetensorsFile({entry}), "shard-00001.safetensors");
    EXPECT_THAT(OpenSharded(inputs, "export").status(),
                IsRefusal("export/shard-00001.safetensors lacks its piece of w"));
  }
}

TEST(ShardedTest, ANewerFormatIsRefusedForItsVersionAndNotForItsNewFields) {
  const Inputs inputs = ShardedExport(R"({"format_version": 3, "novelty": true})");
  EXPECT_THAT(OpenSharded(inputs, "export").status().message(),
              testing::HasSubstr("format version 3"));
}

}  // namespace
}  // namespace lockstep

#include "common/spec/fields.h"

#include <algorithm>
#include <map>

#include "absl/strings/str_cat.h"
#include "common/spec/run_spec.h"
#include "tests/common/jobs.h"

namespace lockstep {
namespace {

using google::protobuf::Descriptor;
using google::protobuf::FieldDescriptor;
using Role = v1::FieldRole;

// Adds the fields of `type` and of every message of ours that it can contain.
void CollectFields(const Descriptor& type, std::set<const FieldDescriptor*>& fields) {
  for (int i = 0; i < type.field_count(); ++i) {
    const FieldDescriptor* field = type.field(i);
    const Descriptor* nested = field->message_type();
    if (fields.insert(field).second && nested != nullptr && !field->is_map() &&
        nested->file()->package() == "lockstep.v1")
      CollectFields(*nested, fields);
  }
}

std::set<const FieldDescriptor*> AllJobFields() {
  std::set<const FieldDescriptor*> fields;
  CollectFields(*v1::JobSpec::descriptor(), fields);
  return fields;
}

std::vector<std::string> NamesWithEffect(Role::Effect effect) {
  std::vector<std::string> names;
  const Descriptor& job = *v1::JobSpec::descriptor();
  for (int i = 0; i < job.field_count(); ++i) {
    if (EffectOf(*job.field(i)) == effect) names.emplace_back(job.field(i)->name());
  }
  return names;
}

std::vector<std::string> InputsText(const v1::JobSpec& run) {
  std::vector<std::string> lines;
  for (const InputPath& input : InputPaths(run))
    lines.push_back(absl::StrCat(input.field, " ", input.path, " ", Role::Input_Name(input.kind)));
  return lines;
}

// An option in any other place would be ignored, so it is a mistake too.
TEST(FieldsTest, ExactlyTheTopLevelFieldsStateAnEffect) {
  for (const FieldDescriptor* field : AllJobFields()) {
    EXPECT_EQ(EffectOf(*field) != Role::EFFECT_UNSPECIFIED,
              field->containing_type() == v1::JobSpec::descriptor())
        << field->full_name() << ": see the option `effect` in job_spec.proto";
  }
}

TEST(FieldsTest, ExactlyTheStringFieldsStateWhetherTheyArePaths) {
  for (const FieldDescriptor* field : AllJobFields()) {
    EXPECT_EQ(InputOf(*field) != Role::INPUT_UNSPECIFIED,
              field->type() == FieldDescriptor::TYPE_STRING)
        << field->full_name() << ": see the option `input` in job_spec.proto";
  }
}

// Verdicts and warnings name the fields in this order.
TEST(FieldsTest, EffectsAreThoseOfTheRelease) {
  EXPECT_THAT(NamesWithEffect(Role::TASK),
              ElementsAre("seed", "model", "data", "steps", "epochs", "batch_size", "loss",
                          "optimizer", "batch_norm", "broadcast_buffers"));
  EXPECT_THAT(
      NamesWithEffect(Role::ROUNDING),
      ElementsAre("cut", "precision", "arithmetic", "threads", "device", "recorded", "reduction"));
  EXPECT_THAT(NamesWithEffect(Role::MEASUREMENT), ElementsAre("validation", "audit", "profile"));
  EXPECT_THAT(NamesWithEffect(Role::SHORTHAND), ElementsAre("micro_batch_size"));
}

TEST(FieldsTest, PathsAreThoseOfTheRelease) {
  std::map<std::string, Role::Input> paths;
  for (const FieldDescriptor* field : AllJobFields()) {
    if (InputOf(*field) != Role::INPUT_UNSPECIFIED && InputOf(*field) != Role::NOT_A_PATH)
      paths[std::string(field->full_name())] = InputOf(*field);
  }
  const std::map<std::string, Role::Input> want = {
      {"lockstep.v1.JobSpec.recorded", Role::TRACE_FOLDER},
      {"lockstep.v1.Model.hugging_face", Role::MODEL_FOLDER},
      {"lockstep.v1.Model.exported", Role::SINGLE_FILE},
      {"lockstep.v1.Model.graph", Role::SINGLE_FILE},
      {"lockstep.v1.Data.prepared", Role::PREPARED_FOLDER},
      {"lockstep.v1.Data.Source.prepared", Role::PREPARED_FOLDER},
      {"lockstep.v1.Data.Source.tokens", Role::SINGLE_FILE},
      {"lockstep.v1.Data.tokenizer_folder", Role::TOKENIZER_FOLDER},
      {"lockstep.v1.Model.Lora.from", Role::ADAPTER_FOLDER},
      {"lockstep.v1.Model.Weights.from", Role::WEIGHTS},
      {"lockstep.v1.Data.tokens", Role::SINGLE_FILE},
      {"lockstep.v1.Data.tensors", Role::SINGLE_FILE},
      {"lockstep.v1.Data.text", Role::SINGLE_FILE},
      {"lockstep.v1.Data.images", Role::IMAGE_FOLDER}};
  EXPECT_EQ(paths, want);
}

TEST(FieldsTest, InputsAreFoundAtAnyDepth) {
  const auto run = Proto<v1::JobSpec>(R"(
    name: "not a path"
    model { hugging_face: "gpt2" weights { from: "root://shared/w" allow_missing: "head.*" } }
    data { text: "a.jsonl" field: "body" }
    recorded: "trace/"
    validation { data { images: "root://pictures/val" } })");
  EXPECT_THAT(
      InputsText(run),
      ElementsAre("model.hugging_face gpt2 MODEL_FOLDER",
                  "model.weights.from root://shared/w WEIGHTS", "data.text a.jsonl SINGLE_FILE",
                  "recorded trace/ TRACE_FOLDER", "recorded trace/trace.json SINGLE_FILE",
                  "recorded trace/sketches.safetensors SINGLE_FILE",
                  "validation.data.images root://pictures/val IMAGE_FOLDER"));
  EXPECT_THAT(DataRoots(run), ElementsAre("pictures", "shared"));
  EXPECT_THAT(InputsText(Job(kLayersJob)), IsEmpty());
}

TEST(FieldsTest, OnlyFieldsOfTheGivenEffectAreComparedOrCleared) {
  const v1::JobSpec plain = Job(kLanguageJob);
  v1::JobSpec other = Job(kLanguageJob, "steps: 4 threads: 2 recompute: true audit { every: 1 }");
  EXPECT_THAT(DifferingFields(Role::TASK, plain, other), ElementsAre("steps"));
  EXPECT_THAT(DifferingFields(Role::ROUNDING, plain, other), ElementsAre("threads"));
  EXPECT_THAT(DifferingFields(Role::TASK, plain, Job(kLanguageJob, "batch_norm { sync: false }")),
              IsEmpty());
  ClearFields(Role::MEASUREMENT, other);
  EXPECT_EQ(ProtoText(other), ProtoText(Job(kLanguageJob, "steps: 4 threads: 2 recompute: true")));
}

TEST(FieldsTest, AxesAreTheFieldsOfMeshShape) {
  const Descriptor& type = *v1::MeshShape::descriptor();
  v1::MeshShape mesh;
  std::vector<std::pair<std::string, int>> want;
  int ranks = 1;
  for (int i = 0; i < type.field_count(); ++i) {
    EXPECT_EQ(AxesOf(WithAllAxes({})).at(i).second, 1);
    v1::MeshShape::GetReflection()->SetInt32(&mesh, type.field(i), i + 2);
    want.emplace_back(type.field(i)->name(), i + 2);
    ranks *= i + 2;
  }
  // The axes are nested in this order, and not in that of their fields.
  std::rotate(want.begin() + 3, want.begin() + 5, want.begin() + 6);
  EXPECT_EQ(want[3].first, "expert");
  EXPECT_EQ(AxesOf(mesh), want);
  EXPECT_EQ(RankCount(mesh), ranks);
}

}  // namespace
}  // namespace lockstep

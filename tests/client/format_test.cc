#include "display/format.h"

#include "absl/strings/str_cat.h"
#include "google/protobuf/util/json_util.h"
#include "tests/common/support.h"

namespace lockstep {
namespace {

TEST(JsonTextTest, MapsAreSortedAtAnyDepth) {
  v1::Job job;
  v1::JobSpec& spec = *job.add_runs()->mutable_spec();
  for (const char letter : std::string_view("hcfadgbe")) {
    (*spec.mutable_labels())[std::string(1, letter)] = "";
    (*spec.mutable_model()->mutable_llama()->mutable_fields())[std::string(1, letter)]
        .set_bool_value(true);
  }
  std::string json = JsonText(job);
  std::erase_if(json, [](char sign) { return sign == ' ' || sign == '\n' || sign == '"'; });
  EXPECT_EQ(json,
            "{runs:[{spec:{model:{llama:{a:true,b:true,c:true,d:true,e:true,f:true,g:true,h:true}},"
            "labels:{a:,b:,c:,d:,e:,f:,g:,h:}}}]}");
}

TEST(JsonTextTest, AllElseIsAsProtocolBuffersPrintsIt) {
  const auto job = Proto<v1::Job>(R"(
    name: "Zoë <\"" state: FAILED seed: 18446744073709551615 create_time { seconds: 1 nanos: 5000 }
    runs { step: 0 latest { loss: nan grad_norm: -0.0 lr: 1e-5 } }
    spec { step_timeout { seconds: 90 } prefetch: false precision: PRECISION_UNSPECIFIED
           loss { mse {} } optimizer { adamw { betas: [0.9, 0] } } labels { key: "" value: "" }
           model { gpt2 {} config { fields { key: "a" value { list_value {
             values { null_value: NULL_VALUE } values { number_value: 0 }
             values { bool_value: false } values { struct_value {} } } } } } } })");
  std::string want;
  ASSERT_TRUE(google::protobuf::util::MessageToJsonString(
                  job, &want, {.add_whitespace = true, .preserve_proto_field_names = true})
                  .ok());
  EXPECT_EQ(JsonText(job), want);
  EXPECT_EQ(JsonText(v1::Job()), "{}\n");
}

TEST(PlanTextTest, APeakBeforeTheFirstGradientIsExplained) {
  const auto text_with = [](int gradient_bytes) {
    return PlanText(Proto<v1::Plan>(absl::StrCat(
        "runs { samples: 8 trainable_parameters: 524288 ranks { tiles: 1 parameter_bytes: 2097152 ",
        "activation_bytes: 512 gradient_bytes: ", gradient_bytes,
        " peak_tensor_bytes: ", 2097664 + gradient_bytes, " } }")));
  };
  EXPECT_THAT(text_with(0), testing::EndsWith(R"(
  RANKS  MICRO-BATCHES  PEAK MEMORY  = PARAMETERS  + GRADIENTS SO FAR  + OPTIMIZER STATE  + ACTIVATIONS
  0      1              2.0 MiB      2.0 MiB       none yet            none               512 B
  none yet: memory peaks before the rank keeps its first gradient; all gradients of the model take 2.0 MiB
)"));
  EXPECT_THAT(text_with(2048), testing::EndsWith("2.0 KiB             none               512 B\n"));
}

TEST(PlanTextTest, ASamplesTargetsAreMarkedAndItsControlCharactersEscaped) {
  const std::string text = PlanText(Proto<v1::Plan>(R"(
    runs { sources { path: "chats" samples: 5 rows: 2 tokens: 15 padding: 0.0625 share: 1
                     example { text: "Zoë\033[2J\302\233\\\n" }
                     example { text: "yes " is_target: true } } })"));
  EXPECT_THAT(text, testing::HasSubstr(R"(
  SOURCE  SAMPLES  ROWS  TOKENS  PADDING  SHARE
  chats   5        2     15      6.2%     100.0%
  the first sample of chats:
    context  "Zoë\x1b[2J\u009b\\\n"
    target   "yes "
)"));
}

}  // namespace
}  // namespace lockstep

#include "common/spec/vision_spec.h"

#include <algorithm>
#include <set>

#include "absl/strings/str_join.h"
#include "common/errors.h"
#include "common/spec/ranges.h"

namespace lockstep {
namespace {

using Numbers = google::protobuf::RepeatedField<double>;
using Sizes = google::protobuf::RepeatedField<int32_t>;

constexpr int kMaxWidth = 1 << 20;
constexpr int kMaxCrops = 64;

void Fill(Numbers& numbers, std::initializer_list<double> usual) {
  if (numbers.empty()) numbers.Assign(usual.begin(), usual.end());
}

void FillLoss(v1::Loss& loss) {
  if (loss.has_swav()) {
    v1::Loss::Swav& swav = *loss.mutable_swav();
    if (!swav.has_temperature()) swav.set_temperature(0.1);
    if (!swav.has_epsilon()) swav.set_epsilon(0.05);
    if (!swav.has_iterations()) swav.set_iterations(3);
    if (swav.assignment_crops().empty()) {
      swav.add_assignment_crops(0);
      swav.add_assignment_crops(1);
    }
  }
  if (loss.has_simclr() && !loss.simclr().has_temperature())
    loss.mutable_simclr()->set_temperature(0.1);
  if (loss.has_barlow_twins()) {
    v1::Loss::BarlowTwins& twins = *loss.mutable_barlow_twins();
    if (!twins.has_lambda()) twins.set_lambda(0.0051);
    if (!twins.has_scale()) twins.set_scale(0.024);
  }
}

void FillImages(v1::Data& data) {
  for (v1::Data::Crop& crop : *data.mutable_crops()) {
    if (!crop.has_count()) crop.set_count(1);
  }
  if (!data.has_images()) return;
  Fill(*data.mutable_mean(), {0.485, 0.456, 0.406});
  Fill(*data.mutable_std(), {0.229, 0.224, 0.225});
  if (!data.has_augment()) return;
  v1::Data::Augment& augment = *data.mutable_augment();
  if (augment.has_color_jitter() && !augment.color_jitter().has_p())
    augment.mutable_color_jitter()->set_p(1);
  if (!augment.has_blur()) return;
  if (!augment.blur().has_p()) augment.mutable_blur()->set_p(1);
  Fill(*augment.mutable_blur()->mutable_sigma(), {0.1, 2});
}

absl::Status CheckSizes(const std::string& field, const Sizes& sizes) {
  Errors errors;
  errors.Check(CheckRange("the length of " + field, sizes.size(), 1, 64));
  for (const int size : sizes) errors.Check(CheckRange("a size in " + field, size, 1, kMaxWidth));
  return errors.status();
}

template <typename Mlp>
absl::Status CheckMlp(const std::string& field, const Mlp& mlp) {
  Errors errors;
  errors.Check(CheckSizes(field + ".widths", mlp.widths()));
  if (mlp.widths_size() == 1 && (mlp.batch_norm() || mlp.dropout() != 0)) {
    errors.Add(
        field,
        ": batch_norm and dropout lie between layers, and one width gives one layer; remove them");
  } else {
    errors.Check(CheckBetween(field + ".dropout", mlp.dropout(), 0, 1));
  }
  return errors.status();
}

absl::Status CheckHead(const v1::Head& head) {
  if (head.has_classifier())
    return CheckRange("model.head.classifier.classes", head.classifier().classes(), 1, kMaxWidth);
  if (head.has_mlp()) return CheckMlp("model.head.mlp", head.mlp());
  if (!head.has_swav()) return BadInput("model.head is missing; give classifier, mlp or swav");
  return AllErrors({CheckMlp("model.head.swav", head.swav()),
                    CheckSizes("model.head.swav.prototypes", head.swav().prototypes())});
}

absl::Status CheckInterval(const std::string& field, const Numbers& ends, double most) {
  if (ends.size() == 2 && ends[0] > 0 && ends[0] <= ends[1] && ends[1] <= most)
    return absl::OkStatus();
  return BadInput(field, " must be two numbers, the smaller first, above 0 and at most ", most,
                  ", but is [", absl::StrJoin(ends, ", "), "]");
}

absl::Status CheckAugment(const v1::Data::Augment& augment) {
  const auto& jitter = augment.color_jitter();
  Errors errors;
  for (const auto& [name, value, most] : {std::tuple{"flip", augment.flip(), 1.0},
                                          {"grayscale", augment.grayscale(), 1.0},
                                          {"blur.p", augment.blur().p(), 1.0},
                                          {"color_jitter.p", jitter.p(), 1.0},
                                          {"color_jitter.brightness", jitter.brightness(), 10.0},
                                          {"color_jitter.contrast", jitter.contrast(), 10.0},
                                          {"color_jitter.saturation", jitter.saturation(), 10.0},
                                          {"color_jitter.hue", jitter.hue(), 0.5}}) {
    errors.Check(CheckBetween(absl::StrCat("data.augment.", name), value, 0, most));
  }
  if (augment.has_blur())
    errors.Check(CheckInterval("data.augment.blur.sigma", augment.blur().sigma(), 100));
  return errors.status();
}

absl::Status CheckCrops(const std::string& field, const v1::Data& data) {
  if (data.crops().empty())
    return BadInput(field, ".crops is missing; give a list such as [{size: 224}]");
  RETURN_IF_ERROR(CheckRange("the length of " + field + ".crops", data.crops_size(), 1, kMaxCrops));
  Errors errors;
  for (int i = 0; i < data.crops_size(); ++i) {
    const v1::Data::Crop& crop = data.crops(i);
    const std::string name = absl::StrCat(field, ".crops[", i, "]");
    errors.Check(CheckRange(name + ".size", crop.size(), 1, 1 << 14));
    errors.Check(CheckRange(name + ".count", crop.count(), 1, kMaxCrops));
    if (!crop.scale().empty()) errors.Check(CheckInterval(name + ".scale", crop.scale(), 1));
    if (!crop.has_resize()) continue;
    if (!crop.scale().empty()) errors.Add(name, " has both scale and resize; keep one");
    errors.Check(CheckRange(name + ".resize.size", crop.resize().size(), crop.size(), 1 << 14));
  }
  return errors.status();
}

// With `has_processor`, the client is yet to take the crops from the model's image processor.
absl::Status CheckImages(const std::string& field, const v1::Data& data, const v1::Loss& loss,
                         bool has_processor) {
  // Data without a source has an error of its own, and nothing says which rules apply to it.
  if (data.source_case() == v1::Data::SOURCE_NOT_SET) return absl::OkStatus();
  const bool has_scale = std::ranges::any_of(data.crops(), [](const v1::Data::Crop& crop) {
    return !crop.scale().empty() || crop.has_resize();
  });
  if (!data.has_images() &&
      (data.has_augment() || data.has_workers() || has_scale ||
       data.mean_size() + data.std_size() > 0 || (data.crops_size() > 0 && !ComparesCrops(loss)))) {
    return BadInput(field, ": crops, augment, mean, std and workers apply only to ", field,
                    ".images; remove them");
  }
  if (!data.has_images()) return ComparesCrops(loss) ? CheckCrops(field, data) : absl::OkStatus();
  Errors errors;
  if (!has_processor || !data.crops().empty()) errors.Check(CheckCrops(field, data));
  if (data.mean_size() != 3 || data.std_size() != 3) {
    errors.Add(field, ".mean and .std must have three numbers each, for red, green and blue, but ",
               "have ", data.mean_size(), " and ", data.std_size());
  }
  for (const double deviation : data.std()) errors.Check(CheckPositive(field + ".std", deviation));
  if (data.has_workers()) errors.Check(CheckRange(field + ".workers", data.workers(), 1, 256));
  errors.Check(CheckAugment(data.augment()));
  return errors.status();
}

absl::Status CheckSwav(const v1::Loss::Swav& swav, int batch_size) {
  constexpr int kLongestQueue = 1 << 24;
  Errors errors;
  errors.Check(CheckPositive("loss.swav.temperature", swav.temperature()));
  errors.Check(CheckPositive("loss.swav.epsilon", swav.epsilon()));
  errors.Check(CheckRange("loss.swav.iterations", swav.iterations(), 1, 1000));
  errors.Check(CheckRange("loss.swav.hard_steps", swav.hard_steps(), 0, kMaxSteps));
  errors.Check(CheckRange("loss.swav.queue_start", swav.queue_start(), 0, kMaxSteps));
  if (swav.queue_length() != 0) {
    const int least = batch_size >= 1 && batch_size <= kLongestQueue ? batch_size : 1;
    errors.Check(CheckRange("loss.swav.queue_length", swav.queue_length(), least, kLongestQueue));
  } else if (swav.has_queue_start()) {
    errors.Add("loss.swav.queue_start has no effect without a queue_length");
  }
  return errors.status();
}

// Checks that sound crops are as many as the loss compares.
absl::Status CheckCropCount(const v1::Data& data, const v1::Loss& loss) {
  int crops = 0;
  for (const v1::Data::Crop& crop : data.crops()) crops += crop.count();
  if (!loss.has_swav() && crops != 2)
    return BadInput("data.crops gives ", crops, " crops of each sample; this loss needs exactly 2");
  if (crops < 2)
    return BadInput("data.crops gives one crop of each sample; loss.swav needs at least 2");
  Errors errors;
  std::set<int> seen;
  for (const int crop : loss.swav().assignment_crops()) {
    if (errors.Check(CheckRange("a crop in loss.swav.assignment_crops", crop, 0, crops - 1)) &&
        !seen.insert(crop).second)
      errors.Add("loss.swav.assignment_crops has ", crop, " twice; keep one");
  }
  return errors.status();
}

absl::Status CheckCropLoss(const v1::JobSpec& run) {
  const v1::Loss& loss = run.loss();
  Errors errors;
  if (run.has_validation()) {
    errors.Add(
        "validation: a loss that compares crops depends on the batch, and has no value for one "
        "sample; remove it");
  }
  if (CheckCrops("data", run.data()).ok()) errors.Check(CheckCropCount(run.data(), loss));
  if (loss.has_swav()) {
    errors.Check(CheckSwav(loss.swav(), run.batch_size()));
  } else if (loss.has_simclr()) {
    errors.Check(CheckPositive("loss.simclr.temperature", loss.simclr().temperature()));
  } else {
    errors.Check(CheckNotNegative("loss.barlow_twins.lambda", loss.barlow_twins().lambda()));
    errors.Check(CheckPositive("loss.barlow_twins.scale", loss.barlow_twins().scale()));
  }
  return errors.status();
}

absl::Status CheckHeadFitsLoss(const v1::Head& head, const v1::Loss& loss) {
  if (head.has_swav() != loss.has_swav())
    return BadInput("loss.swav and model.head.swav need each other");
  if (ComparesCrops(loss) && !head.has_swav() && !head.has_mlp())
    return BadInput("loss.simclr and loss.barlow_twins need model.regnet with model.head.mlp");
  return absl::OkStatus();
}

absl::Status CheckHeldOutImages(const v1::Data& data, bool has_processor) {
  if (data.has_augment() || data.has_workers() ||
      std::ranges::any_of(data.crops(), &v1::Data::Crop::scale_size))
    return BadInput(
        "validation.data takes no augment, no workers and no crop with a scale; remove them");
  return CheckImages("validation.data", data, {}, has_processor);
}

}  // namespace

void FillVisionDefaults(v1::JobSpec& run) {
  if (run.has_loss()) FillLoss(*run.mutable_loss());
  if (run.model().head().has_swav() && !run.model().head().swav().has_normalize_prototypes()) {
    run.mutable_model()->mutable_head()->mutable_swav()->set_normalize_prototypes(true);
  }
  FillImages(*run.mutable_data());
  if (!run.validation().data().has_images()) return;
  v1::Data& held_out = *run.mutable_validation()->mutable_data();
  if (held_out.crops().empty()) {
    for (const v1::Data::Crop& crop : run.data().crops()) {
      v1::Data::Crop& plain = *held_out.add_crops() = crop;
      plain.clear_count();
      plain.clear_scale();
    }
  }
  if (held_out.mean().empty()) *held_out.mutable_mean() = run.data().mean();
  if (held_out.std().empty()) *held_out.mutable_std() = run.data().std();
  FillImages(held_out);
}

absl::Status CheckRegNet(const v1::Model& model) {
  const v1::RegNet& net = model.regnet();
  const bool is_tiny = net.preset() == v1::RegNet::TINY;
  Errors errors;
  if (model.has_head() && (!model.has_regnet() || is_tiny))
    errors.Add("model.head applies only to model.regnet, and not to its tiny preset; remove it");
  if (!model.has_regnet()) return errors.status();
  if (!is_tiny && (net.has_conv_bias() || net.has_linear_bias()))
    errors.Add("model.regnet: conv_bias and linear_bias apply only to the tiny preset");
  if (net.preset() == v1::RegNet::PRESET_UNSPECIFIED) {
    errors.Check(CheckRange("model.regnet.depth", net.depth(), 1, 1000));
    errors.Check(CheckRange("model.regnet.w_0", net.w_0(), 8, 1 << 12));
    errors.Check(CheckBetween("model.regnet.w_a", net.w_a(), 0, 1 << 12));
    errors.Check(CheckBetween("model.regnet.w_m", net.w_m(), 1.01, 16));
    errors.Check(CheckRange("model.regnet.group_width", net.group_width(), 1, kMaxWidth));
  } else if (net.has_depth() || net.has_w_0() || net.has_w_a() || net.has_w_m() ||
             net.has_group_width()) {
    errors.Add("model.regnet has both a preset and widths of its own; keep one");
  }
  if (!is_tiny) errors.Check(CheckHead(model.head()));
  return errors.status();
}

absl::Status CheckVision(const v1::JobSpec& run) {
  const v1::Loss& loss = run.loss();
  const bool has_processor = run.model().has_hugging_face() && !run.model().has_graph();
  Errors errors;
  const bool fits = errors.Check(CheckHeadFitsLoss(run.model().head(), loss));
  // The rules for images hold whatever the loss. Those for other data depend on it.
  if (fits || run.data().has_images())
    errors.Check(CheckImages("data", run.data(), loss, has_processor));
  if (fits) {
    errors.Check(ComparesCrops(loss) ? CheckCropLoss(run)
                                     : CheckHeldOutImages(run.validation().data(), has_processor));
  }
  return errors.status();
}

}  // namespace lockstep

#include "client/foreign_keys.h"

#include <array>

#include "absl/strings/str_split.h"

namespace lockstep {
namespace {

struct ForeignKeys {
  // The names, with spaces between them. One that ends in * stands for all that begin like it.
  std::string_view names;
  std::string_view advice;
};

// The first row that has a name applies.
constexpr auto kForeignKeys = std::to_array<ForeignKeys>({
    // The batch and the length.
    {"gradient_accumulation_steps",
     "give the samples of a whole update as batch_size, and those of one forward as "
     "micro_batch_size"},
    {"per_device_train_batch_size per_gpu_train_batch_size train_batch_size",
     "use micro_batch_size, and give the samples of a whole update over all ranks as batch_size"},
    {"auto_find_batch_size", "set micro_batch_size, whose memory `lockstep plan` estimates"},
    {"num_train_epochs", "use epochs"},
    {"max_steps", "use steps"},
    {"average_tokens_across_devices",
     "remove it, as a mean loss is always that of the whole batch"},

    // The optimizer.
    {"learning_rate", "use optimizer.adamw.lr or optimizer.sgd.lr"},
    {"weight_decay", "use optimizer.adamw.weight_decay or optimizer.sgd.weight_decay"},
    {"adam_beta1 adam_beta2", "use optimizer.adamw.betas, a list of both"},
    {"adam_epsilon", "use optimizer.adamw.eps"},
    {"max_grad_norm", "use optimizer.clip_norm"},
    {"optim optim_args adafactor", "use optimizer.adamw or optimizer.sgd; Lockstep has no other"},
    {"optim_target_modules", "use optimizer.groups for the settings of some parameters"},
    {"lr_scheduler_type", "use optimizer.schedule.decay: constant, linear or cosine"},
    {"lr_scheduler_kwargs", "use optimizer.schedule.min_lr_ratio and total_steps"},
    {"warmup_steps", "use optimizer.schedule.warmup_steps"},
    {"warmup_ratio", "give a number of steps as optimizer.schedule.warmup_steps"},

    // Precision, memory and speed.
    {"bf16", "use `precision: bf16`"},
    {"fp16", "use `precision: fp16`"},
    {"torch_dtype dtype bf16_full_eval fp16_* half_precision_backend",
     "use precision, which applies to training and validation alike"},
    {"tf32", "remove it, as Lockstep never uses TF32"},
    {"gradient_checkpointing*", "use `recompute: true`"},
    {"torch_compile* torchdynamo jit_mode_eval",
     "Lockstep has no torch.compile; cuda_graphs captures a step on a GPU"},
    {"use_liger* liger_kernel_config attn_implementation use_flash_attention_2",
     "remove it, as Lockstep chooses its own kernels"},
    {"use_cache", "remove it, as training keeps no cache of keys and values"},
    {"torch_empty_cache_steps skip_memory_metrics",
     "remove it; `lockstep memory` shows where a run's memory goes"},
    {"activation_offloading", "Lockstep offloads nothing; `recompute: true` saves activations"},
    {"use_cpu no_cuda use_mps_device use_ipex", "use device: cpu or cuda"},
    {"full_determinism", "remove it, as training is always deterministic"},

    // Parallelism.
    {"fsdp* deepspeed", "use mesh.shard, and sharding for the ZeRO stage"},
    {"accelerator_config parallelism_config local_rank", "use mesh; Lockstep starts the ranks"},
    {"tp_size", "use mesh.tensor"},
    {"ddp_bucket_cap_mb", "use bucket_size, which counts elements"},
    {"ddp_broadcast_buffers", "use broadcast_buffers"},
    {"ddp_timeout", "use step_timeout"},
    {"ddp_*", "remove it; mesh.replicate gives DDP, which needs no such setting"},

    // The model and the data.
    {"model_name_or_path model_name model_id model_revision model_init_kwargs",
     "give a local folder as model.hugging_face, and changes to its config as model.config"},
    {"trust_remote_code", "Lockstep runs no Python; export such a model, and use model.exported"},
    {"tokenizer_name tokenizer_name_or_path eos_token pad_token",
     "the tokenizer is that of the folder model.hugging_face, so change it there"},
    {"dataset_text_field", "use data.field"},
    {"dataset_name dataset_config* dataset_train_split train_file train_dataset",
     "give a local file as data.text, data.tokens or data.tensors"},
    {"validation_file eval_dataset dataset_test_split", "use validation.data"},
    {"max_length max_seq_length block_size", "use data.sequence_length"},
    {"packing packing_strategy eval_packing padding_free pad_to_multiple_of",
     "data.text is always packed; in data.tensors, position_ids marks the documents"},
    {"assistant_only_loss completion_only_loss chat_template*",
     "lockstep.write_chat makes a file for data.tensors in which only answers are targets"},
    {"shuffle_dataset train_sampling_strategy", "use data.shuffle"},
    {"group_by_length length_column_name", "Lockstep does not group samples by length"},
    {"data_seed", "use seed, which also decides the order of the samples"},
    {"dataloader_num_workers", "use data.workers for images; other data needs no such setting"},
    {"dataloader_drop_last", "remove it, as every batch is full"},
    {"dataloader_* dataset_num_proc dataset_kwargs remove_unused_columns label_names",
     "remove it, as ranks read their samples straight from the file that data names"},

    // Losses and methods.
    {"label_smoothing_factor neftune_noise_alpha loss_type",
     "Lockstep's built-in models lack this; write it in PyTorch, and use model.exported"},
    {"use_peft peft_config lora_* use_dora use_rslora",
     "Lockstep has no LoRA or other adapters; optimizer.groups can freeze parameters"},
    {"load_in_4bit load_in_8bit bnb_* use_bnb_nested_quant quantization_config",
     "Lockstep does not train quantised weights"},
    {"max_prompt_length max_completion_length num_generations use_vllm reward_* ref_model*",
     "Lockstep has no generation, and no DPO or reinforcement learning"},

    // Validation.
    {"do_eval eval_strategy evaluation_strategy eval_steps",
     "use validation.data, and validation.every for the steps between validations"},
    {"eval_* per_device_eval_batch_size per_gpu_eval_batch_size prediction_loss_only "
     "batch_eval_metrics include_for_metrics do_predict",
     "Lockstep's validation has only validation.data and validation.every, and gives the loss"},
    {"load_best_model_at_end metric_for_best_model greater_is_better",
     "Lockstep picks no best model; raise checkpoint.keep, and use `lockstep export --step`"},
    {"do_train", "remove it, as every job trains"},

    // Checkpoints and results.
    {"save_steps save_strategy", "use checkpoint.every"},
    {"save_total_limit", "use checkpoint.keep"},
    {"save_* enable_jit_checkpoint",
     "remove it; a run saves its whole state, and `lockstep export` writes the weights"},
    {"resume_from_checkpoint ignore_data_skip restore_callback_states_from_checkpoint",
     "use `lockstep resume`, or model.weights.from to start a new job from some weights"},
    {"output_dir overwrite_output_dir", "use `lockstep run --out DIR`, or `lockstep export`"},
    {"push_to_hub* hub_*",
     "Lockstep uploads nothing; `lockstep export` writes a folder that you can upload"},
    {"run_name", "use name"},
    {"project", "use labels"},
    {"logging_* report_to trackio_* include_num_input_tokens_seen include_tokens_per_second",
     "remove it; `lockstep metrics` gives every step as CSV or for TensorBoard"},
    {"log_level* log_on_each_node disable_tqdm debug",
     "remove it; `lockstep logs` prints the output of all ranks"},
});

}  // namespace

std::optional<std::string> AdviceForForeignKey(std::string_view key) {
  for (const auto& [names, advice] : kForeignKeys) {
    for (const std::string_view name : absl::StrSplit(names, ' ')) {
      if (name.ends_with('*') ? key.starts_with(name.substr(0, name.size() - 1)) : key == name)
        return std::string(advice);
    }
  }
  return std::nullopt;
}

}  // namespace lockstep

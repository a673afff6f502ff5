# Settings of Transformers' TrainingArguments, TRL and Axolotl, with what to do in a job instead. The
# command line and the Python client both read this file.
#
# A name that ends in * stands for all that begin like it. The first entry that has a name applies.

# The batch and the length.
- names: [gradient_accumulation_steps]
  advice: give the samples of a whole update as batch_size, and those of one forward as micro_batch_size
- names: [per_device_train_batch_size, per_gpu_train_batch_size, train_batch_size]
  advice: use micro_batch_size, and give the samples of a whole update over all ranks as batch_size
- names: [auto_find_batch_size]
  advice: set micro_batch_size, whose memory `lockstep plan` estimates
- names: [num_train_epochs, num_epochs]
  advice: use epochs
- names: [max_steps]
  advice: use steps
- names: [average_tokens_across_devices]
  advice: remove it, as a mean loss is always that of the whole batch

# The optimizer.
- names: [learning_rate]
  advice: use optimizer.adamw.lr or optimizer.sgd.lr
- names: [weight_decay]
  advice: use optimizer.adamw.weight_decay or optimizer.sgd.weight_decay
- names: [adam_beta1, adam_beta2]
  advice: use optimizer.adamw.betas, a list of both
- names: [adam_epsilon]
  advice: use optimizer.adamw.eps
- names: [max_grad_norm]
  advice: use optimizer.clip_norm
- names: [optim, optim_args, adafactor]
  advice: use optimizer.adamw, optimizer.sgd or optimizer.muon; Lockstep has no other
- names: [optim_target_modules]
  advice: use optimizer.groups for the settings of some parameters
- names: [lr_scheduler_type, lr_scheduler]
  advice: "use optimizer.schedule.decay: constant, linear or cosine"
- names: [lr_scheduler_kwargs, num_decay_steps, num_stable_steps, cosine_min_lr_ratio]
  advice: use optimizer.schedule.decay_steps, min_lr_ratio and total_steps
- names: [warmup_steps]
  advice: use optimizer.schedule.warmup_steps
- names: [warmup_ratio]
  advice: give a number of steps as optimizer.schedule.warmup_steps

# Precision, memory and speed.
- names: [bf16]
  advice: "use `precision: bf16`"
- names: [fp16]
  advice: "use `precision: fp16`"
- names: [torch_dtype, dtype, bf16_full_eval, fp16_*, half_precision_backend]
  advice: use precision, which applies to training and validation alike
- names: [tf32]
  advice: remove it, as Lockstep never uses TF32
- names: [gradient_checkpointing*]
  advice: "use `recompute: true`"
- names: [torch_compile*, torchdynamo, jit_mode_eval]
  advice: Lockstep has no torch.compile; cuda_graphs captures a step on a GPU
- names: [use_liger*, liger_kernel_config, attn_implementation, use_flash_attention_2,
          flash_attention, cut_cross_entropy]
  advice: remove it, as Lockstep chooses its own kernels
- names: [use_cache]
  advice: remove it, as training keeps no cache of keys and values
- names: [torch_empty_cache_steps, skip_memory_metrics]
  advice: remove it; `lockstep memory` shows where a run's memory goes
- names: [activation_offloading]
  advice: "Lockstep offloads nothing; `recompute: true` saves activations"
- names: [use_cpu, no_cuda, use_mps_device, use_ipex]
  advice: "use device: cpu or cuda"
- names: [full_determinism]
  advice: remove it, as training is always deterministic

# Parallelism.
- names: [fsdp*, deepspeed]
  advice: use mesh.shard, and sharding for the ZeRO stage
- names: [accelerator_config, parallelism_config, local_rank]
  advice: use mesh; Lockstep starts the ranks
- names: [tp_size]
  advice: use mesh.tensor
- names: [cp_size, sp_size, context_parallel_size, sequence_parallel_degree]
  advice: use mesh.context
- names: [ep_size, expert_parallel_size, expert_model_parallel_size]
  advice: use mesh.expert
- names: [ddp_bucket_cap_mb]
  advice: use bucket_size, which counts elements
- names: [ddp_broadcast_buffers]
  advice: use broadcast_buffers
- names: [ddp_timeout]
  advice: use step_timeout
- names: [ddp_*]
  advice: remove it; mesh.replicate gives DDP, which needs no such setting

# The model and the data.
- names: [model_name_or_path, model_name, model_id, model_revision, model_init_kwargs, base_model]
  advice: give a folder or hf://ORG/NAME as model.hugging_face, and changes to its config as model.config
- names: [trust_remote_code]
  advice: code in a model's folder is never run; export such a model, and use model.exported
- names: [tokenizer_name, tokenizer_name_or_path, tokenizer_config, processing_class]
  advice: give a folder or hf://ORG/NAME as data.tokenizer; by default it is the model's
- names: [eos_token, pad_token, special_tokens]
  advice: change the token in a copy of the tokenizer's folder, and give that as data.tokenizer
- names: [dataset_text_field, field_messages]
  advice: "use data.columns, as in {text: body}, or data.field with data.text"
- names: [dataset_name, dataset_config*, dataset_train_split, train_file, train_dataset]
  advice: give local files as data.dataset
- names: [datasets, dataset_mixer]
  advice: give local files as data.dataset, or several sources with weights as data.mix
- names: [dataset_prepared_path]
  advice: run `lockstep prepare`, and give its folder as data.prepared
- names: [validation_file, eval_dataset, dataset_test_split, test_datasets, val_set_size]
  advice: use validation.data
- names: [max_length, max_seq_length, block_size, sequence_len]
  advice: use data.sequence_length
- names: [packing, packing_strategy, sample_packing, padding_free]
  advice: "use `packing: true` within data"
- names: [eval_packing, eval_sample_packing]
  advice: use validation.data.packing, which by default is data.packing
- names: [pad_to_multiple_of, pad_to_sequence_len]
  advice: remove it, and use data.packing to spare the padding
- names: [truncation_mode, max_prompt_length, max_completion_length]
  advice: data.sequence_length bounds a prompt with its answer, and data.truncate shortens longer ones
- names: [assistant_only_loss, completion_only_loss, train_on_inputs, roles_to_train]
  advice: remove it; of conversations and of prompts with completions, only the answers are targets
- names: [chat_template*]
  advice: use data.chat_template and data.chat_template_kwargs
- names: [shuffle_dataset, train_sampling_strategy]
  advice: use data.shuffle
- names: [group_by_length, length_column_name]
  advice: Lockstep does not group samples by length
- names: [data_seed]
  advice: use seed, which also decides the order of the samples
- names: [dataloader_num_workers]
  advice: use data.workers for images; other data needs no such setting
- names: [dataloader_drop_last]
  advice: remove it, as every batch is full
- names: [dataloader_*, dataset_num_proc, dataset_kwargs, remove_unused_columns, label_names]
  advice: remove it, as ranks read their samples straight from the file that data names

# Losses and methods.
- names: [label_smoothing_factor, neftune_noise_alpha]
  advice: Lockstep's losses lack this; write it in PyTorch, and use model.exported
- names: [loss_type]
  advice: Lockstep has the cross-entropy and DPO's sigmoid loss, and none of their variants
- names: [task_type, init_lora_weights, fan_in_fan_out, inference_mode]
  advice: remove it, as Lockstep writes an adapter's config from the model
- names: [r, lora_r]
  advice: use model.lora.rank
- names: [lora_alpha]
  advice: use model.lora.alpha
- names: [lora_dropout]
  advice: use model.lora.dropout
- names: [lora_target_*, target_modules]
  advice: use model.lora.targets, which by default are all linear layers but the head
- names: [lora_modules_to_save, modules_to_save]
  advice: use model.lora.also_train
- names: [lora_model_dir]
  advice: use model.lora.from
- names: [use_dora, use_rslora, peft_use_*]
  advice: Lockstep has plain LoRA as model.lora, and none of its variants
- names: [use_peft, peft_config, adapter, lora_*]
  advice: "use model.lora, as in {rank: 16, alpha: 32}"
- names: [load_in_4bit, load_in_8bit, bnb_*, use_bnb_nested_quant, quantization_config]
  advice: Lockstep does not train quantised weights
- names: [rl, rl_beta, dpo_beta]
  advice: "for DPO, use `loss: {dpo: {beta: 0.1}}`; Lockstep has no other preference loss"
- names: [ref_model*, precompute_ref_*, sync_ref_model, reference_free]
  advice: remove it, as the reference of loss.dpo is always the initial model
- names: [num_generations, use_vllm, reward_*]
  advice: Lockstep has no generation, and no reinforcement learning

# Validation.
- names: [do_eval, eval_strategy, evaluation_strategy, eval_steps, evals_per_epoch]
  advice: use validation.data, and validation.every for the steps between validations
- names: [eval_*, per_device_eval_batch_size, per_gpu_eval_batch_size, prediction_loss_only,
          batch_eval_metrics, include_for_metrics, do_predict]
  advice: Lockstep's validation has only validation.data and validation.every, and gives val_loss and val_accuracy
- names: [load_best_model_at_end, metric_for_best_model, greater_is_better]
  advice: use checkpoint.keep_best, which goes by the validation loss, and export with --best
- names: [do_train]
  advice: remove it, as every job trains

# Checkpoints and results.
- names: [save_steps, save_strategy, saves_per_epoch]
  advice: use checkpoint.every
- names: [save_total_limit]
  advice: use checkpoint.keep
- names: [save_*, enable_jit_checkpoint]
  advice: remove it; a run saves its whole state, and `lockstep export` writes the weights
- names: [resume_from_checkpoint, ignore_data_skip, restore_callback_states_from_checkpoint]
  advice: use `lockstep resume` or `lockstep fork`, or model.weights.from to start a new job from some weights
- names: [output_dir, overwrite_output_dir]
  advice: use `lockstep run --out DIR`, or `lockstep export`
- names: [push_to_hub*, hub_*]
  advice: Lockstep uploads nothing; `lockstep export` writes a folder that you can upload
- names: [run_name]
  advice: use name
- names: [project]
  advice: use labels
- names: [logging_*, report_to, trackio_*, wandb_*, use_tensorboard, include_num_input_tokens_seen,
          include_tokens_per_second]
  advice: remove it; `lockstep metrics` gives every step as CSV or for TensorBoard
- names: [log_level*, log_on_each_node, disable_tqdm, debug]
  advice: remove it; `lockstep logs` prints the output of all ranks

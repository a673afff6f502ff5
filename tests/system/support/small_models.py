"""Shrinks any causal language model of Transformers by its config, and saves it as a folder."""

import re

import tokenizers
import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

ALL = sorted(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES)
# The families that people tune most.
POPULAR = [
    "deepseek_v3",
    "gemma3_text",
    "gemma4_text",
    "gpt_oss",
    "mixtral",
    "olmo3",
    "phi3",
    "qwen3_5_text",
    "qwen3_moe",
    "smollm3",
]
VOCABULARY = 101
_MOST_PARAMETERS = 20_000_000

# The value of each setting whose whole name matches, unless it is None in the default config. The
# first match counts. Caps and windows are small enough to matter.
_SMALL = {
    r".*vocab_size.*": VOCABULARY,
    r"(hidden_size|d_model|n_embd|embed_dim|emb_dim|embedding_size|word_embed_proj_dim)": 32,
    r"(input|output)_embedding_size|embedding_dim|lru_width|attention_hidden_size": 32,
    r".*(intermediate_size.*|ffn_dim|ffn_hidden_size|d_inner|n_inner|dim_ff|dff)": 48,
    r"(num_hidden_layers|n_layers?|num_layers|.*coder_layers)": 2,
    r"(.*coder_|num_)attention_heads|n_heads?|num_heads|linear_num_value_heads": 4,
    r".*(num_key_value_heads|num_kv_heads|linear_num_key_heads)": 2,
    r"(qk_rope_head_dim|qk_nope_head_dim|d_head|dim_head|kv_channels|.*head_dim)": 8,
    r"rotary_dim": 4,
    r"(kv|q|o)_lora_rank|hidden_size_per_layer_input": 16,
    r"(num_local_experts|num_experts|n_routed_experts|moe_num_experts)": 6,
    r"(num_experts_per_tok|top_k_experts|moe_k|moe_topk|n_group|index_n_heads)": 2,
    r"topk_group|first_k_dense_replace|num_dense_layers|moe_layer_start_index": 1,
    r"(max_position_embeddings|n_positions|max_target_positions|max_seq_len)": 64,
    r"(sliding_window|window_size|attention_chunk_size|index_topk|attention_window_size)": 4,
    r"mamba_n_heads|mamba_num_heads": 8,
    r"mamba_d_head|mamba_d_state|state_size|ssm_state_size": 8,
    r"mamba_chunk_size|chunk_size": 4,
    r"mamba_n_groups|n_groups": 1,
    r".*softcap.*|logits_soft_cap|swiglu_limit": 1.5,
    r".*(dropout.*|pdrop|layerdrop|jitter.*|drop_path_rate)": 0.0,
    r"is_decoder": True,
}
# What some models need besides.
_GEMMA4 = {"global_head_dim": 16, "final_logit_softcapping": 1.5}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 8}
_EXPERTS = {"n_routed_experts": 6, "n_shared_experts": 1, "num_experts_per_tok": 2}
_OWN = {
    "blt": {"encoder_hash_byte_group_vocab": 50},
    "blt_local_decoder": {"hidden_size_global": 32},
    "blt_local_encoder": {"hidden_size_global": 32},
    "cohere_compass_text": {
        "rope_parameters": {
            "full_attention": {
                "rope_type": "default",
                "rope_theta": 1e4,
                "mrope_section": [2, 1, 1],
            }
        }
    },
    "dbrx": {
        "attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0},
        "ffn_config": {"hidden_size": 32, "ffn_hidden_size": 32},
    },
    "deepseek_v2": _EXPERTS,
    "dots1": _EXPERTS,
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma3n_text": {"num_kv_shared_layers": 0},
    "gemma4_text": _GEMMA4
    | {"enable_moe_block": True, "num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 16},
    "gemma4_unified_text": _GEMMA4,
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "hunyuan_v1_dense": {"head_dim": 8},
    "hunyuan_v1_moe": {"head_dim": 8},
    "kimi_linear": {"num_experts_per_token": 2, "linear_num_heads": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"zero_expert_num": 2, "expert_ffn_hidden_size": 16},
    "mamba2": {"num_heads": 8},
    "ministral": {"head_dim": 8},
    "nemotron": {"num_key_value_heads": 2},
    # With four layers, one rounding of the weights moves Transformers' own second gradient norm by
    # more than the tests allow.
    "qwen3_next": {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]},
    "qwen4_exp_text": _INDEXER | {"indexer_budget": 4, "indexer_compress_ratio": 2},
    "reformer": {
        "axial_pos_embds_dim": [16, 16],
        "axial_pos_shape": [3, 3],
        "attn_layers": ["local"] * 2,
    },
    "xlm": {"causal": True},
    "xlnet": {"attn_type": "uni"},
    "xmod": {"default_language": "en_XX"},
    "zamba": {
        "num_hidden_layers": 3,
        "layers_block_type": ["linear_attention", "hybrid", "hybrid"],
        "attention_hidden_size": 64,
        "attention_head_dim": 16,
    },
    "zamba2": {"attention_head_dim": 16, "attention_hidden_size": 64},
    "zaya": {"num_experts_per_tok": 1, "router_hidden_size": 16},
}


def _small_settings(config):
    settings, usual = {}, config.to_dict()
    for key, value in usual.items():
        if key in config.sub_configs and value:
            inner = getattr(config, key)
            settings[key] = {"model_type": inner.model_type, **_small_settings(inner)}
        elif re.search(r"token_(id|index)$", key) and value is not None:
            settings[key] = 0 if key.startswith("pad") else VOCABULARY - 1
        elif isinstance(value, int | float):
            small = (one for pattern, one in _SMALL.items() if re.fullmatch(pattern, key))
            if (new := next(small, None)) is not None:
                settings[key] = int(new) if new == 0 and isinstance(value, int) else new
    # Multi-head latent attention shares no heads, and derives the size of each.
    if "kv_lora_rank" in usual:
        settings["num_key_value_heads"] = 4
        settings.pop("qk_head_dim", None)
    # Each kind of layer stays, and occurs twice if there are at most two kinds.
    lists = {
        key: value
        for key, value in usual.items()
        if isinstance(value, list)
        and len(value) == usual.get("num_hidden_layers")
        and "layer" in key
    }
    kinds = list(dict.fromkeys(zip(*lists.values(), strict=True)))
    if kinds:
        kinds = (kinds * 2)[:4]
        settings |= {key: [kind[i] for kind in kinds] for i, key in enumerate(lists)}
        settings["num_hidden_layers"] = len(kinds)
    return settings | _OWN.get(config.model_type, {})


def small_config(model_type, **changes):
    kind = transformers.CONFIG_MAPPING[model_type]
    settings = _OWN.get(model_type, {}) if kind.has_no_defaults_at_init else _small_settings(kind())
    return kind(**settings | changes)


def save_small(model_type, folder, factory=transformers.AutoModelForCausalLM, **changes):
    """Saves a model whose weights are large, so that caps, sinks and biases matter."""
    torch.manual_seed(0)
    config = small_config(model_type, **changes)
    with torch.device("meta"):
        sizes = {name: p.numel() for name, p in factory.from_config(config).named_parameters()}
    assert sum(sizes.values()) < _MOST_PARAMETERS, max(sizes, key=sizes.get)
    model = factory.from_config(config, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    if type(model.config) not in factory._model_mapping:
        config.save_pretrained(folder)
    return load_eager(folder, factory)


def load_eager(folder, factory=transformers.AutoModelForCausalLM):
    """Loads a folder with Transformers' plainest code, and checks that every tensor has a value."""
    model, report = factory.from_pretrained(
        folder,
        dtype=torch.float32,
        attn_implementation="eager",
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values()), report
    return model


def next_token_loss(model, labels, **inputs):
    """Some classes expect their labels to be shifted already, so this takes only their logits."""
    logits = model(**inputs, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def save_tokenizer(folder, classifies=False):
    """Saves a Unigram tokenizer of letters, a kind that the engine's own BPE does not read."""
    specials = ["<pad>", "<unk>", "<s>", "</s>"]
    letters = [*"▁abcdefghijklmnopqrstuvwxyz.,é\n", "▁the", "ing"]
    model = tokenizers.models.Unigram([(one, -1.0) for one in specials + letters], unk_id=1)
    inner = tokenizers.Tokenizer(model)
    inner.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
    inner.post_processor = tokenizers.processors.TemplateProcessing(
        single="<s> $A </s>" if classifies else "<s> $A", special_tokens=[("<s>", 2), ("</s>", 3)]
    )
    roles = dict(zip(("pad_token", "unk_token", "bos_token", "eos_token"), specials, strict=True))
    transformers.PreTrainedTokenizerFast(tokenizer_object=inner, **roles).save_pretrained(folder)
    return transformers.AutoTokenizer.from_pretrained(folder)

"""A tiny random model of any architecture, made by shrinking its default config.

Every tensor of its checkpoint is moved off its initial value, or a lost one would stay hidden.
"""

import functools
import tempfile

import torch
import transformers
from transformers.models.auto import modeling_auto

from tests.tiny import ROOT, tiny_tokenizer

# The smallest sizes that vLLM's CPU kernels take, under each name that a config has for them.
_SIZES = {
    "vocab_size vocab_size_per_layer_input": 288,
    "hidden_size d_model n_embd word_embed_proj_dim dim_model_base ple_embed_dim": 64,
    "out_hidden_size projector_input_dim projector_output_dim vision_output_dim": 64,
    "mm_embed_dim mm_posemb_size output_proj_dims": 64,
    "intermediate_size intermediate_size_mlp ffn_dim ffn_hidden_size": 96,
    "moe_intermediate_size shared_expert_intermediate_size expert_ffn_hidden_size": 32,
    "moe_shared_expert_intermediate_size q_lora_rank o_lora_rank adapter_rank": 32,
    "num_attention_heads n_head n_heads num_heads swa_num_attention_heads index_n_heads": 2,
    "num_kv_heads linear_num_heads linear_num_key_heads linear_num_value_heads o_groups": 2,
    "num_key_value_heads swa_num_key_value_heads n_groups mamba_n_groups": 1,
    "head_dim swa_head_dim query_pre_attn_scalar mamba_d_head mamba_head_dim": 32,
    "linear_head_dim linear_key_head_dim linear_value_head_dim": 64,
    "mamba_n_heads mamba_num_heads num_experts num_local_experts n_routed_experts": 4,
    "moe_num_experts zero_expert_num": 4,
    "num_experts_per_tok num_experts_per_token moe_k moe_topk n_group": 2,
    "topk_group first_k_dense_replace num_dense_layers depth": 1,
    "mamba_d_ssm": 128,
    "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size rotary_dim": 16,
    "hidden_size_per_layer_input laurel_rank time_step_rank mamba_dt_rank hc_lowrank": 16,
    "sliding_window sliding_window_size": 8,
    "max_position_embeddings n_positions max_seq_len original_max_position_embeddings": 256,
}
SIZES = {key: size for keys, size in _SIZES.items() for key in keys.split()}
_DEPTHS = ("num_hidden_layers", "n_layer", "n_layers", "num_layers")


def _multimodal_rope(*sections, **settings):
    """`sections` count the pairs of a head's 32 numbers that each axis rotates."""
    rope = {"rope_type": "default", "rope_theta": 1e4, "mrope_section": list(sections)}
    return {"rope_parameters": rope | settings}


_HYBRID = ["linear_attention", "full_attention"]
_QWEN2_VL = _multimodal_rope(4, 6, 6)
_QWEN3_VL = _multimodal_rope(8, 4, 4, mrope_interleaved=True)
_QWEN3_5 = _multimodal_rope(4, 2, 2, mrope_interleaved=True, partial_rotary_factor=0.5)
_GLM4V = _multimodal_rope(2, 3, 3, partial_rotary_factor=0.5) | {"head_dim": 32}
_LFM2 = {"layer_types": ["conv", "full_attention"]}
_ONE_DENSE = {"first_k_dense_replace": 1}
_GEMMA4 = {"global_head_dim": 64}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 32}
_SIGMOID_ROUTER = {"topk_method": "noaux_tc", "scoring_func": "sigmoid"}
_VISION = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1}
_UNIFIED = {"mm_embed_dim": 64, "mm_posemb_size": 64, "output_proj_dims": 64}
# What a default config leaves out, or what follows from sizes that were shrunk.
PARTICULARS = {
    "afmoe": {"score_func": "sigmoid", "route_norm": True, "n_group": 1, "topk_group": 1},
    "cohere": {"logit_scale": 0.5},
    "cohere2": {"logit_scale": 0.5},
    "cohere2_moe": {"logit_scale": 0.5},
    "cosmos3_edge_text": _QWEN3_VL,
    "dbrx": {
        "attn_config": {"kv_n_heads": 1, "clip_qkv": 8.0, "rope_theta": 1e4},
        "ffn_config": {"hidden_size": 64, "ffn_hidden_size": 96, "moe_top_k": 2},
    },
    "deepseek_v2": {"num_experts_per_tok": 2, "n_group": 1, "topk_group": 1},
    "deepseek_v3": _SIGMOID_ROUTER,
    "deepseek_v32": _SIGMOID_ROUTER,
    "ernie4_5_moe": {"moe_layer_end_index": 1},
    "ernie4_5_vl_moe_text": _multimodal_rope(6, 6, 4),
    "falcon": {"ffn_hidden_size": 256},
    "gemma3n_text": {"num_kv_shared_layers": 0, "intermediate_size": 96},
    "gemma4": {"vision_config": {"model_type": "gemma4_vision", **_VISION}},
    "gemma4_text": _GEMMA4,
    "gemma4_unified": {"vision_config": {"model_type": "gemma4_unified_vision", **_UNIFIED}},
    "gemma4_unified_text": _GEMMA4,
    "glm4_moe": {"head_dim": 32},
    "glm4_moe_lite": _SIGMOID_ROUTER | _ONE_DENSE,
    "glm4v_moe_text": _GLM4V | {"use_qk_norm": False},
    "glm4v_text": _GLM4V,
    "glm_ocr_text": _multimodal_rope(4, 6, 6, partial_rotary_factor=1.0) | {"head_dim": 32},
    "granitemoehybrid": {"layer_types": _HYBRID},
    "hunyuan_v1_dense": {"head_dim": 32},
    "hunyuan_v1_moe": {"head_dim": 32},
    "hunyuan_vl_text": _multimodal_rope(4, 4, 4, 4) | {"head_dim": 32},
    "hy_v3": _ONE_DENSE | {"expert_hidden_dim": 32, "route_norm": True, "qk_norm": True},
    "inkling_text": {"logits_mup_width_multiplier": 2.0},
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "lfm2": _LFM2 | {"full_attn_idxs": None, "conv_dim": 64, "block_dim": 64},
    "lfm2_moe": _LFM2,
    "llama4_text": {"num_experts_per_tok": 1, "moe_layers": [1], "interleave_moe_layer_step": 2},
    "longcat_flash": {
        "mla_scale_q_lora": True,
        "mla_scale_kv_lora": True,
        "zero_expert_type": "identity",
    },
    "mamba2": {"num_heads": 4},
    "minimax_m2": {"rotary_dim": 32, "scoring_func": "sigmoid", "use_routing_bias": True},
    "nemotron": {"num_key_value_heads": 1},
    "paddleocr_vl_text": _QWEN2_VL,
    "qwen2_5_vl_text": _QWEN2_VL,
    "qwen2_vl_text": _QWEN2_VL,
    "qwen3_5_moe_text": _QWEN3_5,
    "qwen3_5_text": _QWEN3_5,
    "qwen3_vl_moe_text": _QWEN3_VL | {"norm_topk_prob": True},
    "qwen3_vl_text": _QWEN3_VL,
    "qwen4_exp_text": _QWEN3_5
    | _INDEXER
    | {"indexer_budget": 64, "indexer_compress_ratio": 4, "output_gate_type": "sigmoid"},
    "step3p5": {"sliding_window": 8},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"], "n_mamba_heads": 4, "mamba_headdim": 32},
}


def tiny_config(model_type, **overrides):
    """`overrides` are settings of the text model."""
    default = transformers.AutoConfig.for_model(model_type)
    return type(default)(**_shrunk(default, default.get_text_config(), overrides))


def _shrunk(config, text, overrides):
    given = config.to_dict()
    settings = {key: size for key, size in SIZES.items() if isinstance(given.get(key), int)}
    if "kv_lora_rank" in given:  # Latent attention has a key for each head, of one size in vLLM.
        settings["num_key_value_heads"] = settings["num_attention_heads"]
        settings.pop("head_dim", None)
    for key in filter(given.get, _DEPTHS):
        by_layer = {k: v for k, v in given.items() if isinstance(v, list) and len(v) == given[key]}
        kept = _one_of_each_kind(by_layer)
        settings |= {name: [values[n] for n in kept] for name, values in by_layer.items()}
        settings[key] = len(kept)
    if "num_attention_heads_per_layer" in settings:
        del settings["num_attention_heads_per_layer"]
    for key in config.sub_configs:
        if isinstance(part := getattr(config, key, None), transformers.PreTrainedConfig):
            settings[key] = {"model_type": part.model_type} | _shrunk(part, text, overrides)
    if config is text:
        settings |= {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2}
    return settings | PARTICULARS.get(config.model_type, {}) | (overrides if config is text else {})


def _one_of_each_kind(by_layer):
    """The first layer of each kind, and at least two."""
    kinds = [values for values in by_layer.values() if len(set(map(str, values))) <= 4]
    first = {}
    for layer, kind in enumerate(zip(*kinds, strict=True)):
        first.setdefault(str(kind), layer)
    return sorted(first.values()) if len(first) > 1 else [0, 1]


@torch.no_grad()
def randomize(model, scale=0.1):
    """Move the parameters and the persistent buffers, by about `scale`."""
    tensors = model.state_dict(keep_vars=True).values()
    for tensor in {id(tensor): tensor for tensor in tensors}.values():
        # A buffer of four axes is a causal mask. Moved, it would let a token see the future.
        if tensor.is_floating_point() and (tensor.requires_grad or tensor.ndim < 4):
            tensor.add_(torch.randn_like(tensor), alpha=scale)


@functools.cache
def tiny_family(model_type, seed=0, **overrides):
    """The folder of a language model, in its multimodal wrapper if it has one. Do not edit it."""
    config = tiny_config(model_type, **overrides)
    wrapped = model_type in modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES
    kind = (
        transformers.AutoModelForImageTextToText if wrapped else transformers.AutoModelForCausalLM
    )
    with torch.device("meta"):
        if (size := kind.from_config(config).num_parameters()) > 5e7:
            raise ValueError(f"{model_type} still has {size:,} parameters: see SIZES")
    torch.manual_seed(seed)
    model = kind.from_config(config)
    randomize(model)
    folder = tempfile.mkdtemp(prefix=f"{model_type}-", dir=ROOT)
    model.save_pretrained(folder)
    tiny_tokenizer("bpe").save_pretrained(folder)
    return folder

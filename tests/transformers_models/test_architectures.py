"""Every language model of the installed `transformers` that builds at a tiny size."""

import collections
import contextlib
import copy
import functools
import warnings

import pytest
import torch

import torch_gradops
from torch_gradops.conversion.blocks.steps import MARK

transformers = pytest.importorskip("transformers")

from language_models import (  # noqa: E402
    VOCABULARY,
    assert_near,
    assert_same_gradients,
    batch,
    head_row,
)
from transformers.models.auto import modeling_auto  # noqa: E402

CLASSES = {
    "causal": modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
    "masked": modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES,
    "seq2seq": modeling_auto.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING_NAMES,
}
# The settings that a config gets, if it has them. Scales and caps are set so that they matter.
SETTINGS = {
    VOCABULARY: "vocab_size decoder_vocab_size src_vocab_size tgt_vocab_size "
    "vocab_size_per_layer_input",
    32: "hidden_size d_model n_embd emb_dim dim embed_dim embedding_size word_embed_proj_dim "
    "lru_width attention_hidden_size input_embedding_size output_embedding_size",
    48: "intermediate_size ffn_dim d_ff d_inner dff n_inner hidden_dim encoder_ffn_dim "
    "decoder_ffn_dim ffn_hidden_size moe_intermediate_size shared_expert_intermediate_size "
    "shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size dense_intermediate_size",
    16: "head_dim d_kv d_head kv_channels kv_lora_rank q_lora_rank v_head_dim mamba_d_state "
    "state_size mamba_chunk_size chunk_size linear_key_head_dim linear_value_head_dim "
    "hidden_size_per_layer_input",
    8: "rotary_dim qk_rope_head_dim qk_nope_head_dim",
    4: "num_experts num_local_experts n_routed_experts moe_num_experts",
    2: "num_attention_heads num_key_value_heads n_head n_heads num_heads attention_heads "
    "encoder_attention_heads decoder_attention_heads num_encoder_attention_heads "
    "num_decoder_attention_heads num_experts_per_tok moe_topk moe_k mamba_n_heads "
    "linear_num_key_heads linear_num_value_heads num_hidden_layers n_layer n_layers num_layers "
    "encoder_layers decoder_layers num_decoder_layers num_encoder_layers eos_token_id",
    1: "n_group topk_group n_groups first_k_dense_replace bos_token_id decoder_start_token_id",
    0: "pad_token_id num_kv_shared_layers",
    0.5: "final_logit_softcapping logits_soft_cap output_logit_soft_cap logit_scale "
    "logits_scaling lm_head_multiplier",
}
TINY = {name: value for value, names in SETTINGS.items() for name in names.split()}
OWN_SETTINGS = {
    "dots1": {"n_shared_experts": 1},
    "gpt_neo": {"attention_types": [[["global", "local"], 1]]},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "mamba2": {"num_heads": 4},
    "mimo_v2_flash": {"num_attention_heads": 4},
    "reformer": {"is_decoder": True, "axial_pos_embds": False},
    "xmod": {"default_language": "en_XX"},
    "zamba2": {"layers_block_type": ["mamba", "hybrid"]},
    "zaya": {"num_experts_per_tok": 1},
}
MOST_PARAMETERS = 20_000_000
# These must build, and be fused. The others may fall back, or not build.
FAMILIES = {
    "causal": "bart bloom cohere falcon gemma2 gemma3_text gpt2 gpt_neox granite llama mamba "
    "mistral mixtral olmo2 opt phi phi3 qwen2 qwen3 qwen3_moe",
    "masked": "albert bert distilbert electra modernbert roberta",
    "seq2seq": "bart marian mt5 pegasus t5 t5gemma",
}


def tiny_settings(config):
    stored = vars(config)
    settings = {n: v for n, v in TINY.items() if isinstance(stored.get(n, ""), int | float | None)}
    if "use_cache" in stored:
        settings["use_cache"] = False
    if getattr(config, "is_encoder_decoder", False):
        settings["decoder_start_token_id"] = 1
    if "qk_rope_head_dim" in settings:
        settings.pop("head_dim", None)
    for name, part in stored.items():
        if isinstance(part, transformers.PretrainedConfig):
            settings[name] = type(part)(**tiny_settings(part))
    return settings


def step(model, data):
    torch.manual_seed(1)
    output = model(**data)
    (0.7 * output.loss).backward()
    return output


def stock_models(kind, family, data):
    """A new model, and a copy after a step with its output. `None` if the family does not run."""
    with contextlib.suppress(Exception):
        model_class = getattr(transformers, CLASSES[kind][family])
        config_class = model_class.config_class
        config = config_class(**tiny_settings(config_class()) | OWN_SETTINGS.get(family, {}))
        with torch.device("meta"):
            if sum(each.numel() for each in model_class(config).parameters()) > MOST_PARAMETERS:
                return None
        torch.manual_seed(0)
        model = model_class(config).eval()
        for name, bias in (*model.named_parameters(), *model.named_buffers()):
            if name.endswith("bias") and bias.shape[-1:] == (VOCABULARY,):
                torch.nn.init.normal_(bias)
        stock = copy.deepcopy(model)
        output = step(stock, data)
        return (model, stock, output) if output.loss.isfinite() else None


@functools.cache
def compare(kind, family):
    """The head's row and the other steps that were fused, after the model has matched its twin."""
    torch.manual_seed(0)
    data = batch()
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if (built := stock_models(kind, family, data)) is None:
            return None, set()
        ours, stock, expected = built
        actual = step(torch_gradops.convert(ours), data)
    row = head_row(ours)
    assert_near(actual.loss, expected.loss, 1e-5)
    assert_same_gradients(ours, stock, 1e-3)
    assert_near(actual.logits, expected.logits)
    marks = [vars(module).get(MARK) for module in ours.modules()]
    return row, {type(each).__name__ for each in marks if each and each.outcome == ("fused", "")}


@pytest.mark.parametrize(("kind", "family"), [(k, f) for k in CLASSES for f in CLASSES[k]])
def test_against_its_twin(kind, family):
    row = compare(kind, family)[0]
    if family in FAMILIES[kind].split():
        assert row is not None and (row.status, row.reason) == ("fused", "")
    elif row is None:
        pytest.skip("the stock model does not run at this size")
    assert (row.status == "fused") == (row.reason == "")


@pytest.mark.parametrize("kind", CLASSES)
def test_most_are_fused(kind):
    """`pytest -s` shows the counts."""
    rows = {family: row for family in CLASSES[kind] if (row := compare(kind, family)[0])}
    others = {family: row for family, row in rows.items() if row.status != "fused"}
    print(f"\n{kind}: {len(CLASSES[kind])} known, {len(rows)} run, {len(rows) - len(others)} fused")
    for family, row in others.items():
        print(f"  {family}: {row.status}, {row.reason}")
    steps = collections.Counter(name for family in rows for name in compare(kind, family)[1])
    print(f"  {dict(steps)}")
    assert len(others) < len(rows) / 4 and steps["NormStep"] > len(rows) * 0.9
    assert kind != "causal" or min(steps["GateStep"], steps["RotaryStep"]) > len(rows) / 3

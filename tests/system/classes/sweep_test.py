"""Every causal language model of Transformers, shrunk by its config and trained from its folder."""

import json

import pytest
import small_models
import torch
from class_jobs import assert_same_updates, class_job, tensor_shapes, warm, write_rows
from harness import assert_same_exports, on_meshes, sweep

pytestmark = pytest.mark.usefixtures("shared_cluster")

# The models that Lockstep refuses, each with words of its reason.
SEES_AHEAD = "its tokens see later ones"
ROUTES_IN_PYTHON = "needs a tensor's values or the size of a selection"
REFUSED = {
    "aria_text": ROUTES_IN_PYTHON,
    "big_bird": SEES_AHEAD,
    "blt": ROUTES_IN_PYTHON,
    "cpmant": SEES_AHEAD,
    "dbrx": ROUTES_IN_PYTHON,
    "gemma3n": "requires the timm library",
    "gemma3n_text": "writes to the parameter",
    "gemma4_assistant": "Transformers cannot build it",
    "gemma4_unified_assistant": "Transformers cannot build it",
    "longcat_flash": ROUTES_IN_PYTHON,
    "megatron-bert": SEES_AHEAD,
    "musicgen": "Transformers refuses its config",
    "musicgen_melody": "Transformers refuses its config",
    "phimoe": "draws random numbers that would change with the mesh",
    "qwen4_exp": "works only for the example's number of rows",
    "qwen4_exp_text": "works only for the example's number of rows",
    "reformer": "takes a gradient within the forward",
    "rembert": SEES_AHEAD,
    "roformer": SEES_AHEAD,
    "xlnet": "does what torch.export cannot trace",
}
# Transformers cannot build these from their default configs, so their folders have only a type.
UNBUILT = {"gemma3n", "gemma4_assistant", "gemma4_unified_assistant", "musicgen", "musicgen_melody"}
# These match too, but get the warning that their result may depend on cut.data.
WARNED_OF = {"deepseek_v4", "jetmoe", "prophetnet"}
# The first three rotate with complex numbers, and the last has a convolution in groups.
NOT_PORTABLE = {"deepseek_v2", "llama4", "llama4_text", "zaya"}
TRAINED = [name for name in small_models.ALL if name not in REFUSED]


@pytest.mark.parametrize("model_type", sweep(TRAINED, quick=[]))
def test_trains_as_in_transformers(cli, model_type):
    model = small_models.save_small(model_type, cli.folder / "model")
    data = write_rows(cli.folder)
    job = warm(cli, on_meshes(class_job(), {"shard": 3}))

    result = cli.run(job)

    assert_same_exports(cli, result)
    assert (result["runs"][0]["spec"]["arithmetic"] == "VENDOR") == (model_type in NOT_PORTABLE)
    warnings = [text for text in result.get("warnings", []) if "no gradient" not in text]
    assert ["cut.data" in text for text in warnings] == [True] * (model_type in WARNED_OF), warnings
    out = cli.folder / "out/reference"
    assert tensor_shapes(out) == tensor_shapes(cli.folder / "model")
    assert_same_updates(out, small_models.load_eager(out), model, data, job)
    with torch.no_grad():
        ids = data["input_ids"][:1]
        changed = ids.index_fill(1, torch.tensor([7, 8]), 5)
        early = [
            model(input_ids=one, attention_mask=data["attention_mask"][:1], use_cache=False).logits[
                :, :7
            ]
            for one in (ids, changed)
        ]
    assert early[0].allclose(early[1], atol=1e-4), "the model sees the tokens that it predicts"


@pytest.mark.full
@pytest.mark.parametrize("model_type", REFUSED)
def test_is_refused_with_its_reason(cli, model_type):
    if model_type in UNBUILT:
        (cli.folder / "model").mkdir()
        (cli.folder / "model/config.json").write_text(json.dumps({"model_type": model_type}))
    else:
        small_models.save_small(model_type, cli.folder / "model")
    write_rows(cli.folder)

    refusal = cli.refusal(warm(cli, class_job()))

    print(f"{model_type}: {refusal.splitlines()[-1]}")
    assert REFUSED[model_type] in refusal

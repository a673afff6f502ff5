"""Sequence and image classification from a folder, against Transformers and its pipelines."""

import json
import shutil

import numpy as np
import PIL.Image
import pytest
import torch
import transformers
from class_jobs import assert_same_updates, class_job, tensor_shapes, warm
from harness import ROOT, assert_same_exports, on_meshes, read_metrics, run_python, sweep
from oracle import own_loss
from small_models import load_eager, save_small, save_tokenizer

pytestmark = pytest.mark.usefixtures("shared_cluster")
full = pytest.mark.full

TEXT = transformers.AutoModelForSequenceClassification
IMAGE = transformers.AutoModelForImageClassification
TEXTS = ["the cat", "a dog is singing at the door", "", "the bird.", "owls, bats", "no", "yes"] * 2
LABELS = ["good", "bad", "odd", "good", "bad", "bad", "odd"] * 2
STANDING = {"steps": 1, "optimizer": {"sgd": {"lr": 0}}}


def text_job(cli, labels=LABELS, model=None, **changes):
    rows = [
        json.dumps({"text": one, "label": label}) for one, label in zip(TEXTS, labels, strict=True)
    ]
    (cli.folder / "rows.jsonl").write_text("\n".join(rows))
    data = {"dataset": "rows.jsonl", "sequence_length": 12, "truncate": True, "shuffle": False}
    return class_job(**{"model": {"hugging_face": "model"} | (model or {}), "data": data} | changes)


def encoded(tokenizer, config):
    options = {"padding": "max_length", "truncation": True, "max_length": 12}
    batch = tokenizer(TEXTS, **options, return_token_type_ids=False, return_tensors="pt")
    return {**batch, "labels": torch.tensor([config.label2id[label] for label in LABELS])}


@pytest.mark.parametrize(
    "model_type",
    sweep(["bert", "gemma3_text", "gpt2", "llama", "modernbert", "roberta"], quick=["bert"]),
)
def test_a_text_classifier_keeps_its_head_and_its_order_of_labels(cli, model_type):
    labels = {"id2label": {0: "odd", 1: "good", 2: "bad"}, "is_decoder": False, "pad_token_id": 0}
    model = save_small(model_type, cli.folder / "model", TEXT, **labels)
    tokenizer = save_tokenizer(cli.folder / "model", classifies=True)
    job = warm(cli, on_meshes(text_job(cli), {"shard": 3}, {"pipeline": 2}))

    result = cli.run(job)

    assert_same_exports(cli, result)
    assert result["warnings"] == ["data.dataset: kept the rows with no text (2)"]
    trained = load_eager(cli.folder / "out/reference", TEXT)
    assert trained.config.id2label == labels["id2label"]
    data = encoded(tokenizer, trained.config)
    assert_same_updates(cli.folder / "out/reference", trained, model, data, job, own_loss)


@full
@pytest.mark.parametrize(
    ("saved_by", "fresh"),
    [
        (TEXT, "classifier.bias, classifier.weight"),
        (transformers.AutoModelForMaskedLM, "bert.pooler.dense.bias, bert.pooler.dense.weight, cl"),
        (transformers.AutoModel, "classifier.bias, classifier.weight"),
    ],
)
def test_other_labels_or_another_head_give_a_fresh_one(cli, saved_by, fresh):
    # The old head has as many labels as the data, so only their names tell that it is another.
    model = save_small("bert", cli.folder / "model", saved_by, is_decoder=False, num_labels=3)
    save_tokenizer(cli.folder / "model", classifies=True)

    result = cli.run(warm(cli, text_job(cli, **STANDING)))

    assert f": {fresh}" in str(result["warnings"])
    trained = load_eager(cli.folder / "out", TEXT)
    assert trained.config.id2label == {0: "bad", 1: "good", 2: "odd"}
    assert trained.classifier.weight.std().item() == pytest.approx(0.02, rel=0.3)
    assert trained.bert.embeddings.LayerNorm.bias.equal(model.base_model.embeddings.LayerNorm.bias)


@full
def test_labelled_data_that_does_not_fit_is_refused(cli):
    save_small("llama", cli.folder / "model", pad_token_id=None)
    save_tokenizer(cli.folder / "model")
    assert "give model.task as sequence_classification" in cli.refusal(text_job(cli))
    task = {"task": "sequence_classification"}
    job = text_job(cli, model=task)
    cli.run(job)
    assert load_eager(cli.folder / "out", TEXT).config.pad_token_id == 0
    untruncated = job | {"data": job["data"] | {"truncate": False}}
    assert "has 2 samples of more than 12 tokens, and the longest has 23" in cli.refusal(
        untruncated
    )
    (cli.folder / "held.csv").write_text("text,label\nx,good\ny,great\n")
    refusal = cli.refusal(job | {"validation": {"data": {"dataset": "held.csv"}}})
    assert "has the labels great, but the model's are bad, good, odd" in refusal
    (cli.folder / "held.csv").write_text("text,label\nx,0\ny,1\n")
    refusal = cli.refusal(job | {"validation": {"data": {"dataset": "held.csv"}}})
    assert "give both sets names, or both numbers" in refusal
    assert "needs at least two classes" in cli.refusal(text_job(cli, ["a"] * 14, task))


@full
def test_a_head_from_other_weights_is_told_to_have_other_labels(cli):
    save_small("bert", cli.folder / "model", transformers.AutoModel, is_decoder=False)
    save_tokenizer(cli.folder / "model", classifies=True)
    labels = {0: "odd", 1: "good", 2: "bad"}
    other = save_small("bert", cli.folder / "other", TEXT, is_decoder=False, id2label=labels)

    result = cli.run(text_job(cli, model={"weights": {"from": "other"}}, **STANDING))

    assert load_eager(cli.folder / "out", TEXT).classifier.weight.equal(other.classifier.weight)
    warnings = str(result["warnings"])
    assert "start fresh unless model.weights.from has them" in warnings
    assert "labels odd, good, bad, and its rows now stand for bad, good, odd" in warnings


@full
def test_a_stated_pad_token_lets_the_export_make_batches(cli):
    save_small("gpt2", cli.folder / "model")
    tokenizer = save_tokenizer(cli.folder / "model")
    tokenizer.pad_token = None
    tokenizer.save_pretrained(cli.folder / "model")

    cli.run(text_job(cli, model={"task": "sequence_classification", "config": {"pad_token_id": 3}}))

    classify = transformers.pipeline("text-classification", str(cli.folder / "out"))
    scores = [[one["score"] for one in classify(TEXTS[:2], batch_size=size)] for size in (1, 2)]
    assert scores[0] == pytest.approx(scores[1], abs=1e-5)


def write_images(folder, classes):
    """Returns the images in the order of the job's samples, each with its class."""
    generator, images = np.random.default_rng(0), []
    for name in sorted(classes):
        (folder / name).mkdir(parents=True)
        for number in range(4):
            pixels = generator.integers(
                256, size=(*generator.integers(20, 70, 2), 3), dtype=np.uint8
            )
            images.append((PIL.Image.fromarray(pixels), name))
            images[-1][0].save(folder / name / f"{number}.png")
    return images


SQUARE = {"height": 16, "width": 16}
VIT = {"image_size": 16, "patch_size": 4}
IMAGE_MODELS = {
    "vit": (VIT, lambda: transformers.ViTImageProcessor(size=SQUARE)),
    "dinov2": (
        VIT,
        lambda: transformers.BitImageProcessor(size={"shortest_edge": 19}, crop_size=SQUARE),
    ),
    "convnext": (
        {
            "hidden_sizes": [8, 16],
            "depths": [1, 1],
            "num_stages": 2,
            "out_features": None,
            "out_indices": None,
        },
        lambda: transformers.ConvNextImageProcessor(size={"shortest_edge": 16}, crop_pct=0.875),
    ),
}


@pytest.mark.parametrize("model_type", sweep(list(IMAGE_MODELS), quick=["dinov2"]))
def test_images_are_prepared_as_the_processor_does(cli, model_type):
    settings, make_processor = IMAGE_MODELS[model_type]
    labels = {"id2label": {0: "owl", 1: "cat"}}
    model = save_small(model_type, cli.folder / "model", IMAGE, **settings, **labels)
    processor = make_processor()
    processor.save_pretrained(cli.folder / "model")
    images = write_images(cli.folder / "images", ["cat", "owl"])
    job = class_job(model={"hugging_face": "model"}, data={"images": "images", "shuffle": False})
    job["cut"] = {"spatial": 2} if model_type == "vit" else {}

    mesh = {"spatial": 2} if model_type == "vit" else {"shard": 3}
    assert_same_exports(cli, cli.run(warm(cli, on_meshes(job, mesh))))

    out = cli.folder / "out/reference"
    assert tensor_shapes(out) == tensor_shapes(cli.folder / "model")
    data = dict(processor([image for image, _ in images], return_tensors="pt"))
    data["labels"] = torch.tensor([int(name == "cat") for _, name in images])
    assert_same_updates(out, load_eager(out, IMAGE), model, data, job, own_loss)


@full
def test_a_processor_that_the_engine_cannot_follow_is_refused(cli):
    save_small("vit", cli.folder / "model", IMAGE, **VIT)
    write_images(cli.folder / "images", ["cat", "owl"])
    job = class_job(model={"hugging_face": "model"}, data={"images": "images"})
    assert "cannot load its image processor" in cli.refusal(job)
    transformers.ViTImageProcessor(size=SQUARE, resample=0).save_pretrained(cli.folder / "model")
    assert "does more than resize images and crop their middle" in cli.refusal(job)
    job["data"]["crops"] = [{"size": 16, "scale": [0.5, 1]}]
    assert cli.run(job)["runs"][0]["spec"]["data"]["mean"] == [0.5] * 3


@pytest.fixture
def example(cli):
    """Runs an example of the docs on a real model from the hub."""

    def run(name):
        for file in ("prepare.py", f"{name}.yaml"):
            shutil.copy(ROOT / "examples" / file, cli.folder)
        run_python(cli.folder / "prepare.py", name)
        job = cli.json("run", f"{name}.yaml", "--out", "out")
        print(cli("status", job["id"]).stdout, read_metrics(cli.folder / "out")["loss"])
        assert job["runs"][0]["spec"]["mesh"]["shard"] == 2
        assert len(job["runs"][0]["spec"]["model"]["hugging_face"].partition("@")[2]) == 40
        return str(cli.folder / "out")

    yield run
    # The checkpoints take gigabytes.
    cli.stop()
    shutil.rmtree(cli.folder)


@full
def test_the_real_distilbert_learns_to_classify(example):
    classify = transformers.pipeline("text-classification", example("classify-text"))
    texts = ["for name in names: print(name.upper())", "The value is returned to the caller."]
    assert [answer["label"] for answer in classify(texts)] == ["code", "prose"]


@full
def test_the_real_vit_learns_to_classify(cli, example):
    classify = transformers.pipeline("image-classification", example("classify-images"))
    images = sorted(cli.folder.glob("data/stripes/held-out/*/*.png"))
    assert images
    assert [classify(str(one))[0]["label"] for one in images] == [one.parent.name for one in images]

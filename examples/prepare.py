"""Writes an example's data, and its model if it needs a file, into `data/` beside this script."""

import argparse
import csv
import inspect
import json
from pathlib import Path
from pydoc_data.topics import topics

import lockstep
import numpy as np
import PIL.Image
import pyarrow.parquet
import torch
import transformers
from safetensors.torch import save_file

DATA = Path(__file__).parent / "data"


def english() -> str:
    """Returns the text of the Python language reference, which comes with Python."""
    return "\n".join(topics.values())


def save_language_model(name: str, folder: Path) -> None:
    transformers.AutoModelForCausalLM.from_pretrained(name).save_pretrained(folder)
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder)


def distilgpt2() -> None:
    save_language_model("distilbert/distilgpt2", DATA / "distilgpt2")
    tokenizer = transformers.AutoTokenizer.from_pretrained(DATA / "distilgpt2")
    np.save(DATA / "english.npy", np.array(tokenizer(english(), verbose=False).input_ids, np.int32))


def smollm2() -> None:
    save_language_model("HuggingFaceTB/SmolLM2-135M-Instruct", DATA / "smollm2")
    text = english()
    (DATA / "held-out.txt").write_text(text[:3000], encoding="utf-8")
    (DATA / "english.txt").write_text(text[3000:], encoding="utf-8")


def chat() -> None:
    """Writes the conversations of a help desk that answers every question in the same form."""
    things = ("printer", "badge", "laptop", "monitor", "phone", "keyboard", "headset", "camera")
    faults = ["My {} is broken.", "I lost my {}.", "Who can fix a {}?", "I need a new {}."]
    faults += ["The {} makes a noise.", "How do I return a {}?"]
    chats = [
        [
            {"role": "user", "content": fault.format(thing)},
            {"role": "assistant", "content": f"Please bring the {thing} form to desk 12."},
        ]
        for thing in things
        for fault in faults
    ]
    (DATA / "chats").mkdir(exist_ok=True)
    for part in range(2):
        table = pyarrow.table({"messages": chats[6 + part :: 2]})
        pyarrow.parquet.write_table(table, DATA / f"chats/part-{part}.parquet")
    lines = [json.dumps({"messages": messages}) + "\n" for messages in chats[:6]]
    (DATA / "held-out.jsonl").write_text("".join(lines), encoding="utf-8")


def vit() -> None:
    model = transformers.ViTForImageClassification.from_pretrained("google/vit-base-patch16-224")
    # Noisy stripes: horizontal for class 0, and vertical for class 1.
    torch.manual_seed(0)
    labels = torch.arange(16) % 2
    stripes = torch.sin(torch.arange(224.0) / 4)[:, None].expand(3, 224, 224)
    images = torch.stack([stripes.mT if label else stripes for label in labels])
    data = {"pixel_values": images + 0.3 * torch.randn_like(images), "labels": labels}
    save_file(data, DATA / "stripes.safetensors")
    lockstep.export(model, {name: rows[:2] for name, rows in data.items()}, DATA / "vit.pt2")


def classify_text() -> None:
    code = [line for line in inspect.getsource(argparse).splitlines() if "(" in line]
    prose = [line for line in english().splitlines() if line[:1].isalpha()]
    rows = []
    for label, lines in (("code", code), ("prose", prose)):
        rows += [(line.strip(), label) for line in lines if len(line.strip()) > 30][:200]
    with open(DATA / "lines.csv", "w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows])


def classify_images() -> None:
    generator = np.random.default_rng(0)
    for part, count in (("train", 12), ("held-out", 3)):
        for name in ("horizontal", "vertical"):
            folder = DATA / "stripes" / part / name
            folder.mkdir(parents=True, exist_ok=True)
            for number in range(count):
                wave = np.sin(np.arange(160) / generator.uniform(2, 6))
                stripes = wave[:, None, None] if name == "horizontal" else wave[None, :, None]
                pixels = 128 + 80 * stripes + generator.uniform(-40, 40, (160, 160, 3))
                PIL.Image.fromarray(pixels.astype(np.uint8)).save(folder / f"{number}.png")


if __name__ == "__main__":
    examples = {
        example.__name__.replace("_", "-"): example
        for example in (chat, classify_images, classify_text, distilgpt2, smollm2, vit)
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("example", choices=examples)
    prepare = examples[parser.parse_args().example]
    DATA.mkdir(exist_ok=True)
    prepare()

"""The chat example, on the real SmolLM2-135M-Instruct."""

import os
import shutil
import signal

import peft
import pytest
import transformers
from harness import ROOT, read_metrics, run_python

pytestmark = pytest.mark.full


def answer(model, tokenizer, question):
    chat = [{"role": "user", "content": question}]
    prompt = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    tokens = model.generate(**prompt, max_new_tokens=20, do_sample=False)
    return tokenizer.decode(tokens[0, prompt["input_ids"].shape[1] :], skip_special_tokens=True)


def test_the_adapter_has_the_same_bits_through_a_killed_rank_and_answers(cli):
    for name in ("prepare.py", "chat.yaml"):
        shutil.copy(ROOT / "examples" / name, cli.folder)
    run_python(cli.folder / "prepare.py", "chat")
    cli.start_coordinator()
    cli.start_worker("one", 2)

    sharded = cli.json("run", "chat.yaml", "--out", "sharded")
    alone = cli.json("run", "chat.yaml", "--out", "alone", "--set", "mesh=null")
    job_id = cli("submit", "chat.yaml", "--set", "checkpoint.every=3").stdout.strip()
    cli.await_run(job_id, lambda run: run.get("checkpoint_step"), 600)
    os.kill(cli.pid_of_rank(job_id, 1), signal.SIGKILL)
    killed = cli.json("watch", job_id)
    cli("export", job_id, "killed")

    assert killed["runs"][0]["attempts"] == 2
    assert len({job["runs"][0]["fingerprint"] for job in (sharded, alone, killed)}) == 1
    files = [
        cli.folder / name / "adapter_model.safetensors" for name in ("sharded", "alone", "killed")
    ]
    assert len({file.read_bytes() for file in files}) == 1
    size = int(cli.json("checkpoints", job_id)["checkpoints"][-1]["size_bytes"])
    print(f"the adapter has {files[0].stat().st_size >> 20} MiB, and a checkpoint {size >> 20} MiB")
    assert size < 3 * files[0].stat().st_size
    losses = read_metrics(cli.folder / "sharded")["loss"]
    print(f"the loss falls from {losses[0]:.2f} to {losses[-1]:.2f} in {len(losses)} steps")

    cli("export", job_id, "merged", "--merge")
    tokenizer = transformers.AutoTokenizer.from_pretrained(cli.folder / "sharded")
    for model in (
        peft.AutoPeftModelForCausalLM.from_pretrained(cli.folder / "sharded"),
        transformers.AutoModelForCausalLM.from_pretrained(cli.folder / "merged"),
    ):
        said = answer(model, tokenizer, "My printer is broken.")
        assert said == "Please bring the printer form to desk 12."
    chat = transformers.pipeline("text-generation", str(cli.folder / "sharded"))
    reply = chat([{"role": "user", "content": "My printer is broken."}], do_sample=False)
    assert reply[0]["generated_text"][-1]["content"] == said

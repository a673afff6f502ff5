"""`data.dataset`, `lockstep prepare` and `data.prepared`."""

import csv
import gzip
import io
import json
import lzma

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from class_jobs import class_job
from lockstep._errors import PreparationError
from lockstep._prepare.job import prepare_job
from small_models import save_small, save_tokenizer, small_config

pytestmark = pytest.mark.usefixtures("shared_cluster")

TEXTS = ["the café, opening.", 'a "b"\nc', "singing", "null", "the end"]
LABELS = ["b", "a", "b", "c", "a"]
ROWS = [{"text": text, "label": label} for text, label in zip(TEXTS, LABELS, strict=True)]


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("model")
    small_config("llama").save_pretrained(folder)
    return folder, save_tokenizer(folder)


@pytest.fixture
def prepare(model_folder, tmp_path, monkeypatch):
    """Prepares files in this process, and returns each sample's tokens with its label."""
    monkeypatch.setenv("LOCKSTEP_CACHE", str(tmp_path / ".cache"))

    def run(files, pattern=None, **fields):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(exist_ok=True)
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        # With a graph of its own, the job needs nothing but its data.
        model = {"hugging_face": str(model_folder[0]), "graph": "none"}
        data = {"dataset": pattern or next(iter(files))} | fields
        prepared = prepare_job({"model": model, "data": data}, tmp_path)
        (folder,), run.warnings = prepared.locations.values(), prepared.warnings
        tokens, ends, labels = (
            np.load(folder / f"{name}.npy") for name in ("tokens", "ends", "labels")
        )
        names = json.loads((folder / "prepared.json").read_text())["label_names"]
        samples = [one.tolist() for one in np.split(tokens, ends[:-1])]
        return samples, [names[label] if names else label for label in labels.tolist()]

    return run


def as_lines(rows, end="\n"):
    return "".join(json.dumps(row, ensure_ascii=False) + end for row in rows)


def as_csv(rows, **options):
    text = io.StringIO()
    csv.writer(text, **options).writerows([rows[0], *(row.values() for row in rows)])
    return text.getvalue()


def as_table(rows, write, metadata=None):
    sink = pa.BufferOutputStream()
    write(pa.Table.from_pylist(rows).replace_schema_metadata(metadata), sink)
    return sink.getvalue().to_pybytes()


def as_arrow(rows, open_writer):
    def write(table, sink):
        with open_writer(sink, table.schema) as writer:
            writer.write_table(table, 2)

    return as_table(rows, write)


FORMS = {
    "rows.jsonl": as_lines(ROWS),
    "windows.JSONL": "\ufeff" + as_lines(ROWS, "\r\n\r\n").rstrip(),
    "list.json": json.dumps(ROWS, indent=2),
    "lines.json.gz": gzip.compress(as_lines(ROWS).encode()),
    "rows.jsonl.zst": pa.compress(as_lines(ROWS).encode(), "zstd", asbytes=True),
    "excel.csv": "\ufeff" + as_csv(ROWS).replace('"\nc', '"\r\nc') + ",\r\n",
    "rows.tsv.xz": lzma.compress(as_csv(ROWS, delimiter="\t").encode()),
    "semicolons.csv": as_csv(ROWS, delimiter=";").replace("text;label", "Text;LABEL"),
    "capitals.parquet": as_table(
        [{key.title(): value for key, value in row.items()} for row in ROWS], pq.write_table
    ),
    "rows.parquet": as_table(ROWS, pq.write_table),
    "stream.arrow": as_arrow(ROWS, pa.ipc.new_stream),
    "file.arrow": as_arrow(ROWS, pa.ipc.new_file),
}


@pytest.mark.parametrize("name", FORMS)
def test_every_form_gives_the_ids_of_the_tokenizer(prepare, model_folder, name):
    assert prepare({name: FORMS[name]}) == (model_folder[1](TEXTS)["input_ids"], LABELS)


def test_texts_with_no_label_end_in_one_end_token(prepare, model_folder):
    rows = [{"body": "one"}, {"body": ""}, {"body": "two</s>"}]
    files = {"d/2.jsonl": as_lines(rows[1:]), "d/1.jsonl": as_lines(rows[:1]), "d/._1.jsonl": "\0"}
    wanted = model_folder[1](["one</s>", "two</s>"])["input_ids"]
    for pattern in ("d", "d/*.jsonl"):
        assert prepare(files, pattern, columns={"text": "body"}) == (wanted, [])
    whole = model_folder[1](["a\nb\n</s>"])["input_ids"]
    assert prepare({"book.txt": "\ufeffa\r\nb\r\n"}) == (whole, [])


def test_labels_are_numbers_or_names(prepare):
    assert prepare({"a.csv": "text,label\nx, 2\ny,0.0\nz,1E1\n"})[1] == [2, 0, 10]
    assert prepare({"a.csv": "text,label\n,good\ny,Good.\n"})[1] == ["good", "Good."]
    assert prepare.warnings == [
        "data.dataset: kept the rows with no text (1)",
        "data.dataset: these labels look alike, but are separate classes: good and Good.",
    ]
    features = {"info": {"features": {"label": {"_type": "ClassLabel", "names": ["z", "a"]}}}}
    rows = [{"text": "x", "label": 1}, {"text": "y", "label": 0}]
    table = as_table(rows, pq.write_table, {"huggingface": json.dumps(features)})
    assert prepare({"a.parquet": table})[1] == ["a", "z"]


@pytest.mark.parametrize(
    ("files", "words"),
    [
        ({"a.jsonl": '{"text": "x"}\n\n{"text": 3}'}, "a.jsonl: line 3 has 3 as its text"),
        ({"a.jsonl": '{"text": "x"}\n{"text": "y\n'}, "line 2 is not valid JSON"),
        ({"a.jsonl": '{"text": "\\ud800"}'}, "line 1 has half of a surrogate pair"),
        ({"a.jsonl": '{"body": "x"}'}, "has no column text, but body; name the right one"),
        ({"a.jsonl": '{"messages": []}'}, "line 1: `messages` must be a list of at least"),
        ({"a.jsonl": '{"text": "x"}\n{"text": "y", "label": 1}'}, "the rows before it have none"),
        ({"a.jsonl": "[" * 100_000}, "nested too deeply"),
        ({"a.jsonl": ""}, "has no row with a text"),
        ({"a.csv": "text,label\nx,1\ny,z\n"}, "line 3 has the label 'z', and an earlier row has 1"),
        ({"a.csv": "text,label\nx,-1\n"}, "line 2 has the label '-1'"),
        ({"a.csv": "text,label\nx,0.5\n"}, "line 2 has the label '0.5'"),
        ({"a.csv": "text,label\nx, y,1\n"}, "line 2 has 3 cells, but the header has 2"),
        ({"a.csv": 'text,label\n"x,1\ny,0\n'}, "line 2 is not valid CSV"),
        ({"a.csv": "text\né".encode("utf-16")}, "save it as UTF-8"),
        ({"a.parquet": FORMS["rows.parquet"][:-9]}, "a.parquet cannot be read as parquet"),
        ({"a.jsonl.gz": FORMS["lines.json.gz"][:-20]}, "a.jsonl.gz cannot be read as json"),
        ({"a.xlsx": ""}, "has no file whose name ends in"),
    ],
)
def test_a_bad_file_is_refused_with_its_place(prepare, files, words):
    with pytest.raises(PreparationError) as refusal:
        prepare(files)
    assert words in str(refusal.value)


def test_a_folder_with_several_splits_or_formats_is_refused(prepare):
    with pytest.raises(PreparationError, match="holds the splits test, train"):
        prepare({"d/train-0.jsonl": "", "d/test.jsonl": ""}, "d")
    with pytest.raises(PreparationError, match="several formats"):
        prepare({"e/a.jsonl": "", "e/b.csv": ""}, "e")


@pytest.mark.full
def test_a_dataset_its_prepared_folder_and_its_tokens_train_alike(cli):
    save_small("llama", cli.folder / "model")
    tokenizer = save_tokenizer(cli.folder / "model")
    (cli.folder / "rows.jsonl").write_text(as_lines([{"text": text} for text in TEXTS * 5]))
    ids = tokenizer([text + "</s>" for text in TEXTS * 5])["input_ids"]
    np.save(cli.folder / "ids.npy", np.concatenate(ids))

    def job(**data):
        data["sequence_length"] = 9
        return class_job(model={"hugging_face": "model"}, data=data, validation={"data": data})

    cli.run(job(dataset="rows.jsonl"))
    wanted = [row.split(",")[:3] for row in (cli.folder / "out/metrics.csv").read_text().split()]
    result = cli("prepare", "job.yaml", "--out", "corpus")
    assert result.stdout == "data.prepared: corpus\nvalidation.data.prepared: corpus/validation\n"
    assert "tokenised" not in result.stderr
    cli.env["LOCKSTEP_PYTHON"] = "no-such-python"
    for data in ({"prepared": "corpus"}, {"tokens": "ids.npy"}):
        assert "warnings" not in cli.run(job(**data))
        assert [
            row.split(",")[:3] for row in (cli.folder / "out/metrics.csv").read_text().split()
        ] == wanted

    save_tokenizer(cli.folder / "model", classifies=True)
    assert "another tokenizer.json" in cli.run(job(prepared="corpus"))["warnings"][0]
    np.save(cli.folder / "corpus/tokens.npy", np.arange(50))
    assert "its files do not belong together" in cli.refusal(job(prepared="corpus"))
    (cli.folder / "corpus/prepared.json").write_text('{"format_version": 3}')
    assert "this release reads version" in cli.refusal(job(prepared="corpus"))

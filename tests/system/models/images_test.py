"""Folders of images: what the model sees is what Pillow and torchvision give."""

import shutil
import zipfile

import numpy as np
import pytest
import torch
from harness import ROOT, assert_same_exports, read_metrics, run_python, tiny_job
from lockstep import _images
from PIL import Image, ImageOps
from safetensors.torch import load_file
from torchvision.datasets import ImageFolder
from torchvision.transforms import functional

pytestmark = pytest.mark.usefixtures("shared_cluster")

SIZE = 16


class Witness(torch.nn.Module):
    """Keeps its last batch in buffers, so that the export shows what the model saw."""

    def __init__(self, rows):
        super().__init__()
        self.weight = torch.nn.Parameter(torch.ones(1))
        self.register_buffer("images", torch.zeros(rows, 3, SIZE, SIZE))
        self.register_buffer("classes", torch.zeros(rows, dtype=torch.long))

    def forward(self, x, y):
        self.images.copy_(x)
        self.classes.copy_(y)
        return (self.weight * x).mean()


def witness_job(cli, rows, **data):
    model = Witness(rows)
    torch.export.save(
        torch.export.export(model, (model.images + 1, model.classes + 1)), cli.folder / "model.pt2"
    )
    usual = {
        "images": "photos",
        "shuffle": False,
        "crops": [{"size": SIZE}],
        "mean": [0] * 3,
        "std": [1] * 3,
    }
    return tiny_job(model={"exported": "model.pt2"}, data=usual | data, steps=1, batch_size=rows)


def seen(cli, job):
    cli.run(job)
    return load_file(cli.folder / "out/model.safetensors")


def save(cli, name, image, **options):
    path = cli.folder / "photos" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    image.save(path, **options)
    return path


def picture(width=SIZE, height=SIZE):
    pixels = np.random.default_rng(0).integers(40, 200, (4, 4, 3), dtype=np.uint8)
    return Image.fromarray(pixels).resize((width, height))


def test_images_as_people_have_them(cli):
    photo = picture(40, 24)
    paths = [
        save(cli, f"a/{mode}.png", photo.convert(mode)) for mode in ("1", "L", "LA", "P", "RGB")
    ]
    paths += [save(cli, f"a-b/{mode}.JPG", photo.convert(mode)) for mode in ("CMYK", "L", "RGB")]
    paths.append(save(cli, "a-b/deeper/été 1.Jpeg", photo, progressive=True))
    paths.append(save(cli, "a-b/misnamed.jpg", photo, format="PNG"))
    photo.putalpha(100)
    paths.append(save(cli, "b/alpha.PNG", photo))
    for turn in range(1, 9):
        exif = Image.Exif()
        exif[0x0112] = turn
        paths.append(save(cli, f"b/turn{turn}.jpg", photo.convert("RGB"), exif=exif))
    paths.append(save(cli, "b/webp.WebP", photo, exif=exif))
    paths += [save(cli, f"b/webp{i}.jpg", photo, format="WEBP", lossless=i == 1) for i in range(3)]
    for stray in ("README.txt", "a/Thumbs.db", "a/._L.png", ".DS_Store"):
        (cli.folder / "photos" / stray).write_text("no image")

    job = witness_job(cli, len(paths), mean=[0.1, 0.2, 0.3], std=[0.5, 1, 2])
    assert "left out 2 files" in cli("plan", cli.write(job)).stderr
    state = seen(cli, job)
    assert state["classes"].tolist() == [0] * 5 + [1] * 5 + [2] * 13
    for path, image in zip(paths, state["images"], strict=True):
        want = functional.center_crop(
            functional.to_tensor(ImageOps.exif_transpose(Image.open(path)).convert("RGB")), 24
        )
        want = functional.normalize(
            functional.resize(want, SIZE), job["data"]["mean"], job["data"]["std"]
        )
        torch.testing.assert_close(image, want, atol=1e-5, rtol=0, msg=path.name)


@pytest.mark.parametrize("kind", ["jpg", "png", "webp"])
@pytest.mark.parametrize("share", [0, 0.1, 0.8])
def test_a_corrupt_image_is_named(cli, kind, share):
    save(cli, "a/good.png", picture())
    path = save(cli, f"a/bad one.{kind}", picture(200, 200))
    path.write_bytes(path.read_bytes()[: int(share * path.stat().st_size)])
    assert f"the image photos/a/bad one.{kind}" in cli.refusal(witness_job(cli, 2))


def test_one_refusal_lists_the_bad_images_of_both_folders(cli):
    good = save(cli, "a/good.jpg", picture())
    shutil.copytree(cli.folder / "photos", cli.folder / "held")
    for number in range(200):
        (cli.folder / f"held/a/{number:03}.png").write_text("<html>")
    save(cli, "a/gif.jpg", picture(), format="GIF")
    good.with_name("empty.webp").touch()
    good.with_name("half.jpg").write_bytes(good.read_bytes()[:-20])
    error = cli.refusal(witness_job(cli, 1) | {"validation": {"data": {"images": "held"}}})
    assert (
        "3 of the 4 images cannot be decoded; replace or remove them:\n"
        "  photos/a/empty.webp: it is empty\n"
        "  photos/a/gif.jpg: its content is not JPEG, PNG or WebP\n"
        "  photos/a/half.jpg: it is a truncated JPEG\n"
        "  200 of the 201 images cannot be decoded"
    ) in error
    listed = error.count("held/a/")
    assert 20 < listed < 200
    assert f"and {200 - listed} more" in error


def test_images_that_lose_something_in_pillow_too_are_warned_of(cli):
    save(cli, "a/deep.png", Image.fromarray(np.full((4, 4), 256, np.uint16)))
    save(cli, "a/dark.png", Image.fromarray(np.full((4, 4), 255, np.uint16)))
    for name in ("a/film.png", "a/film.webp"):
        save(cli, name, picture(), save_all=True, append_images=[picture().rotate(90)])
    path = save(cli, "a/cut.jpg", picture(200, 200))
    path.write_bytes(path.read_bytes()[:-300] + b"\xff\xd9")
    warnings = cli("plan", cli.write(witness_job(cli, 2))).stderr
    assert (
        "wrong pixels, as in Pillow; replace or remove the files (1 image: a/cut.jpg)" in warnings
    )
    assert "to 8 bits (1 image: a/deep.png)" in warnings
    assert "animation is used (2 images: a/film.png, a/film.webp)" in warnings


def test_what_torchvision_finds_in_a_folder_is_used_or_warned_of(cli):
    root = cli.folder / "photos"
    used = ["B/x.png", "a/deep/er/x.webp", "a/x.JPEG", "a-b/x.png", "a.b/x.png", "é/x.jpg"]
    unused = ["a/x.bmp", "a/y.bmp", "a/x.tiff", "a/.hidden.png", "a/.cache/x.png"]
    for shade, name in enumerate(used + unused):
        save(cli, name, Image.new("RGB", (SIZE, SIZE), (20 * shade, 0, 0)))
    (root / "linked").symlink_to("B")
    found = ImageFolder(root)
    assert len(found) == len(used) + len(unused) + 1
    want = [
        (label, image.getpixel((0, 0))[0])
        for (image, label), (path, _) in zip(found, found.samples, strict=True)
        if not path.endswith(tuple(unused))
    ]
    job = witness_job(cli, len(want))
    state = seen(cli, job)
    reds = (255 * state["images"][:, 0, 0, 0]).round().tolist()
    assert sorted(zip(state["classes"].tolist(), reds, strict=True)) == sorted(want)

    with pytest.warns(UserWarning, match="left out") as caught:
        _images.pack(root, cli.folder / "pack.zip")
    messages = [str(warning.message).removeprefix(str(root)) for warning in caught]
    assert "3 files (2 .bmp, 1 .tiff)" in messages[0]
    assert "hidden: a/.cache, a/.hidden.png" in messages[1]
    warnings = cli("plan", cli.write(job)).stderr
    assert all(message in warnings for message in messages)
    packed = zipfile.ZipFile(cli.folder / "pack.zip").namelist()
    assert set(packed) == {f"images/{name}" for name in [*used, "linked/x.png"]}


def test_a_folder_that_does_not_fit_is_refused(cli):
    job = witness_job(cli, 2)
    assert "cannot read the folder" in cli.refusal(job)
    save(cli, "loose.png", picture())
    assert "put them in a folder for each class" in cli.refusal(job)
    save(cli, "a/one.png", picture())
    assert "the model takes exactly 16" in cli.refusal(
        job | {"data": job["data"] | {"crops": [{"size": 8}]}}
    )
    (cli.folder / "photos/b").mkdir()
    assert "photos/b has no JPEG, PNG or WebP" in cli.refusal(job)
    with pytest.raises(ValueError, match="photos/b has no JPEG, PNG or WebP"):
        _images.pack(cli.folder / "photos", cli.folder / "pack.zip")


def test_crops_have_their_areas_and_half_are_flipped(cli):
    across, down = np.meshgrid(*[np.arange(256, dtype=np.uint8)] * 2)
    save(cli, "a/ramp.png", Image.fromarray(np.dstack([across, down, down])))
    images = seen(
        cli,
        witness_job(cli, 200, crops=[{"size": SIZE, "scale": [0.2, 0.5]}], augment={"flip": 0.5}),
    )["images"]
    # Away from the edges, a ramp's step gives the side of the region.
    widths = (images[:, 0, 0, 12] - images[:, 0, 0, 4]) * 2
    heights = (images[:, 1, 12, 0] - images[:, 1, 4, 0]) * 2
    areas, aspects = (widths * heights).abs(), (widths / heights).abs()
    assert (areas.min().item(), areas.max().item()) == pytest.approx((0.2, 0.5), abs=0.02)
    assert (aspects.min().item(), aspects.max().item()) == pytest.approx((3 / 4, 4 / 3), abs=0.03)
    assert 70 < (widths < 0).sum() < 130
    assert images[:, 1].mean((1, 2)).std() > 0.05


@pytest.mark.parametrize(
    ("change", "middle"), [("brightness", 1), ("contrast", 1), ("saturation", 1), ("hue", 0)]
)
def test_colour_jitter_matches_torchvision(cli, change, middle):
    plain = functional.to_tensor(Image.open(save(cli, "a/one.png", picture())))
    images = seen(cli, witness_job(cli, 20, augment={"color_jitter": {change: 0.4}}))["images"]
    amounts = torch.linspace(middle - 0.4, middle + 0.4, 801)
    options = torch.stack(
        [getattr(functional, f"adjust_{change}")(plain, amount) for amount in amounts.tolist()]
    )
    errors, nearest = (images[:, None] - options).abs().amax((2, 3, 4)).min(1)
    assert errors.max() < 3e-3
    assert amounts[nearest].std() > 0.15


def test_blur_and_grey_match_torchvision(cli):
    plain = functional.to_tensor(Image.open(save(cli, "a/one.png", picture())))
    image = seen(cli, witness_job(cli, 2, augment={"grayscale": 1, "blur": {"sigma": [1, 1]}}))[
        "images"
    ][0]
    want = functional.gaussian_blur(functional.rgb_to_grayscale(plain, 3), 7, 1.0)
    torch.testing.assert_close(image[:, 3:-3, 3:-3], want[:, 3:-3, 3:-3])


@pytest.mark.parametrize("steps", [3, pytest.param(100, marks=pytest.mark.full)])
def test_the_swav_example(cli, steps):
    for name in ("swav.yaml", "draw_patterns.py"):
        shutil.copy(ROOT / "examples" / name, cli.folder)
    run_python(cli.folder / "draw_patterns.py")
    assert_same_exports(
        cli,
        cli.json(
            "run", "swav.yaml", "--set", f"steps={steps}", "--set", "device=cpu", "--out", "out"
        ),
    )
    losses = read_metrics(cli.folder / "out/fsdp")["loss"]
    print("the first and last ten losses:", np.mean(losses[:10]), np.mean(losses[-10:]))
    assert steps < 100 or np.mean(losses[-10:]) < 0.75 * np.mean(losses[:10])

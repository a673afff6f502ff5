"""Draws small JPEG, PNG and WebP files of every kind at random."""

import io
import struct
import subprocess
import sys
import zlib
from pathlib import Path

from PIL import Image

# For each PNG colour type, its number of channels and its bit depths.
PNG_TYPES = {
    0: (1, [1, 2, 4, 8, 16]),
    2: (3, [8, 16]),
    3: (1, [1, 2, 4, 8]),
    4: (2, [8, 16]),
    6: (4, [8, 16]),
}
# The first column, first row, column step and row step of each pass of an interlaced PNG.
ADAM7 = [
    (0, 0, 8, 8),
    (4, 0, 8, 8),
    (0, 4, 4, 8),
    (2, 0, 4, 4),
    (0, 2, 2, 4),
    (1, 0, 2, 2),
    (0, 1, 1, 2),
]


def some(rng, items, chance=0.3):
    return [item for item in items if rng.random() < chance]


def noise(rng, mode, size=None):
    size = size or (rng.randint(1, 40), rng.randint(1, 40))
    return Image.frombytes(mode, size, rng.randbytes(size[0] * size[1] * len(mode)))


def saved(image, kind, **options):
    image.save(buffer := io.BytesIO(), kind, **options)
    return buffer.getvalue()


def exif(rng):
    """Returns a TIFF structure with one tag, which is mostly the orientation."""
    order, magic = rng.choice([("<", b"II*\0"), (">", b"MM\0*")])
    kind, value = rng.choice([(3, "H2x"), (3, "H2x"), (4, "I"), (8, "h2x")])
    tag = rng.choice([0x112, 0x112, 0x112, 0x128])
    return magic + struct.pack(f"{order}IHHHI{value}I", 8, 1, tag, kind, 1, rng.randint(0, 9), 0)


def xmp(rng):
    form = rng.choice(['<a tiff:Orientation="{}"/>', "<tiff:Orientation>{}</tiff:Orientation>"])
    return form.format(rng.randint(1, 8)).encode()


def metadata(rng):
    return dict(some(rng, [("exif", b"Exif\0\0" + exif(rng)), ("xmp", xmp(rng))], 0.4))


def chunk(name, data):
    return struct.pack(">I", len(data)) + name + data + struct.pack(">I", zlib.crc32(name + data))


def png_text(rng, key, text):
    return rng.choice(
        [
            chunk(b"tEXt", key + b"\0" + text),
            chunk(b"zTXt", key + b"\0\0" + zlib.compress(text)),
            chunk(b"iTXt", key + b"\0\0\0\0\0" + text),
            chunk(b"iTXt", key + b"\0\1\0\0\0" + zlib.compress(text)),
        ]
    )


def png(rng):
    """Writes the format itself, as Pillow cannot write all that it reads."""
    colour = rng.choice(list(PNG_TYPES))
    channels, depth = PNG_TYPES[colour][0], rng.choice(PNG_TYPES[colour][1])
    width, height, interlace = rng.randint(1, 20), rng.randint(1, 20), rng.randint(0, 1)
    rows = b""
    for left, top, across, down in ADAM7 if interlace else [(0, 0, 1, 1)]:
        length = (len(range(left, width, across)) * channels * depth + 7) // 8
        for _ in range(top, height if length else 0, down):
            # Any bytes are valid after any filter. The zeros give small 16-bit values.
            rows += bytes([rng.randint(0, 4), *(rng.choice([0, x]) for x in rng.randbytes(length))])
    data = zlib.compress(rows, rng.randint(0, 9))
    cut = rng.randint(0, len(data))

    plain = 1 if colour in (0, 4) else 3
    colours = rng.randint(1, 2 ** min(depth, 8))
    before = [
        chunk(b"gAMA", struct.pack(">I", rng.choice([100000, 45455, 220000, 0]))),
        chunk(b"sRGB", b"\0"),
        chunk(b"iCCP", b"profile\0\0" + zlib.compress(rng.randbytes(200))),
        chunk(b"cHRM", struct.pack(">8I", *(rng.randint(1, 70000) for _ in range(8)))),
        chunk(b"cICP", bytes([9, 16, 0, 1])),
        chunk(b"sBIT", bytes([rng.randint(1, depth)] * (3 if colour == 3 else channels))),
        chunk(b"pHYs", struct.pack(">IIB", 1, 2, 0)),
    ]
    palette = some(rng, [chunk(b"PLTE", rng.randbytes(3 * colours))], 1 if colour == 3 else 0.2)
    after = [
        chunk(b"tRNS", rng.randbytes(colours) if colour == 3 else bytes(2 * plain)),
        chunk(b"bKGD", b"\0" if colour == 3 else b"\0\1" * plain),
    ]
    anywhere = [
        chunk(b"eXIf", rng.choice([b"", b"Exif\0\0"]) + exif(rng)),
        chunk(b"tEXt", b"exif\0" + exif(rng)),
        png_text(rng, b"Raw profile type exif", b"\nexif\n26\n%s\n" % exif(rng).hex().encode()),
    ]
    anywhere = [rng.choice(anywhere), png_text(rng, b"XML:com.adobe.xmp", xmp(rng))]
    anywhere += [chunk(b"prVt", rng.randbytes(9)), png_text(rng, b"Comment", b"words")]
    anywhere = some(rng, anywhere)
    early = rng.randint(0, len(anywhere))
    return b"".join(
        [
            b"\x89PNG\r\n\x1a\n",
            chunk(b"IHDR", struct.pack(">IIBBBBB", width, height, depth, colour, 0, 0, interlace)),
            *some(rng, before),
            *palette,
            *some(rng, after),
            *anywhere[:early],
            chunk(b"IDAT", data[:cut]),
            chunk(b"IDAT", data[cut:]),
            *anywhere[early:],
            rng.choice([b"", chunk(b"IEND", b""), chunk(b"IEND", b"") + b"trailing bytes"]),
        ]
    )


def animated_png(rng):
    first = noise(rng, rng.choice(["L", "RGB", "RGBA"]))
    frames = [noise(rng, first.mode, first.size) for _ in range(2)]
    options = {"default_image": rng.random() < 0.5, "blend": rng.randint(0, 1)}
    return saved(first, "PNG", save_all=True, append_images=frames, **options, **metadata(rng))


def jpeg(rng):
    image = noise(rng, rng.choice(["L", "RGB", "RGB", "CMYK"]))
    options = {"quality": rng.randint(1, 100), "subsampling": rng.randint(0, 2)} | metadata(rng)
    options |= dict.fromkeys(some(rng, ["progressive", "optimize", "restart_marker_blocks"]), 1)
    if rng.random() < 0.2:
        options |= {"keep_rgb": True, "subsampling": 0}
    if image.mode != "CMYK" and rng.random() < 0.2:
        return saved(image, "MPO", save_all=True, append_images=[noise(rng, "RGB")], **options)
    content = saved(image, "JPEG", **options)
    adobe = b"Adobe\0\x64\0\0\0\0"
    changes = [
        # Adobe's transform 2 means YCCK, and 7 is unknown.
        (adobe + b"\0", adobe + bytes([rng.choice([2, 2, 7])])),
        (b"JFIF\0\1", b"JFIF\0\3"),
        (b"\xff\xdb\0\x43", b"extraneous\xff\xff\xdb\0\x43"),
    ]
    for old, new in some(rng, changes):
        content = content.replace(old, new, 1)
    return content + rng.choice([b"", b"trailing bytes", content])


def rare_jpeg(rng):
    """Has libjpeg's own program write what Pillow cannot."""
    factors = rng.choice(["1x2", "4x1", "1x4", "4x2", "3x1", "3x2", "2x2,2x1,1x2", "1x1,2x2,2x2"])
    options = ["-sample", factors, *some(rng, ["-arithmetic", "-progressive", "-grayscale"])]
    if rng.random() < 0.2:
        options = ["-lossless", str(rng.randint(1, 7))]
    command = [Path(sys.prefix) / "bin/cjpeg", *options]
    source = saved(noise(rng, "RGB"), "PPM")
    return subprocess.run(command, input=source, capture_output=True, check=True).stdout


def webp(rng):
    image = noise(rng, rng.choice(["L", "RGB", "RGBA"]))
    options = {"quality": rng.randint(1, 100), "method": 0} | metadata(rng)
    options |= dict.fromkeys(some(rng, ["lossless", "exact"], 0.5), True)
    if rng.random() < 0.3:
        # A transparent border makes the first frame smaller than the canvas.
        image = image.convert("RGBA").crop((-4, -2, image.width + 2, image.height))
        options |= {"save_all": True, "append_images": [noise(rng, "RGBA", image.size)]}
    return saved(image, "WEBP", **options)


KINDS = [png, animated_png, jpeg, rare_jpeg, webp]

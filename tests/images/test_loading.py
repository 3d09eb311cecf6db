"""Images as people have them, and what is no image."""

import io
from pathlib import Path

import numpy as np
import pytest
from PIL import ExifTags, Image
from transformers.image_utils import load_image

from genlm.backend.llm._images.loading import load_images

from ..support.vision import picture


def saved(image, kind, **options):
    image.save(file := io.BytesIO(), kind, **options)
    return file.getvalue()


def opened(data):
    return Image.open(io.BytesIO(data))


def sideways():
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(picture(0), "JPEG", exif=exif)


FILES = {
    "rgba": saved(Image.merge("RGBA", [*picture(0).split(), picture(1).split()[0]]), "PNG"),
    "grey": saved(picture(0).convert("L"), "PNG"),
    "two colours": saved(picture(0).convert("1"), "PNG"),
    "palette": saved(picture(0).quantize(16), "GIF", transparency=3),
    "16 bits": saved(Image.fromarray(np.arange(960, dtype=np.uint16).reshape(24, 40)), "PNG"),
    "cmyk": saved(picture(0).convert("CMYK"), "JPEG"),
    "exif": sideways(),
}


@pytest.mark.parametrize("kind", FILES)
def test_an_image_is_read_as_transformers_reads_it(kind):
    given, expected = opened(FILES[kind]), load_image(opened(FILES[kind]))
    (loaded,) = load_images(given)
    (again,) = load_images([loaded])  # as by a client and then its server
    assert loaded.size == ((24, 40) if kind == "exif" else (40, 24))
    assert loaded.mode == "RGB" and loaded.tobytes() == again.tobytes() == expected.tobytes()
    assert (given.mode, given.size) == (opened(FILES[kind]).mode, (40, 24))


def test_what_is_no_image_is_refused():
    with pytest.raises(ValueError, match="never fetched"):
        load_images(["https://example.invalid/cat.png"])
    for other in "cat.png", Path("cat.png"), np.zeros((4, 4, 3)), FILES["grey"], None, [picture(0)]:
        with pytest.raises(TypeError, match=r"use Image\.open for a file"):
            load_images([other])
    with opened(FILES["grey"]) as closed:
        pass
    for unreadable in closed, opened(FILES["rgba"][:200]):
        with pytest.raises(ValueError, match="damaged or closed"):
            load_images(unreadable)


def test_a_size_is_refused_before_any_pixel_is_read():
    def header(width, height):
        return opened(f"P5 {width} {height} 255 ".encode())

    with pytest.warns(Image.DecompressionBombWarning):
        huge = header(12_000, 12_000)
    for images, cause in [
        (huge, "12,000 by 12,000 pixels, and the limit"),
        ([header(8_000, 8_000)] * 5, "320,000,000 pixels in all"),
        (header(1, 60_000), "long side"),
        (Image.new("RGB", (0, 0)), "long side"),
    ]:
        with pytest.raises(ValueError, match=cause):
            load_images(images)

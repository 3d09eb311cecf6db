"""Checks a caller's images, and reads them as plain RGB. Nothing is fetched."""

from __future__ import annotations

from typing import TYPE_CHECKING

from .._checkpoints.process_state import require_module

if TYPE_CHECKING:
    from PIL.Image import Image

EXTRA = "images need Pillow and torchvision: install this package's `images` extra"
MAX_PIXELS = 1 << 27
MAX_PIXELS_IN_ALL = 1 << 28
MAX_ASPECT_RATIO = 200  # a processor may scale the short side up, and the long one with it


def load_images(images: object, max_pixels: int = MAX_PIXELS_IN_ALL) -> list[Image]:
    """Upright RGB copies of a PIL image, or of a list of them, like transformers' `load_image`."""
    require_module("PIL", EXTRA)
    given = [_checked(each) for each in (images if isinstance(images, list | tuple) else [images])]
    if (pixels := sum(image.width * image.height for image in given)) > max_pixels:
        raise ValueError(
            f"the images have {pixels:,} pixels in all, and the limit is {max_pixels:,}; "
            "scale them down with Image.thumbnail"
        )
    return [_as_rgb(image) for image in given]


def _checked(image: object) -> Image:
    """Only an image's header is read."""
    from PIL.Image import Image

    if isinstance(image, str) and "://" in image:
        raise ValueError("an image is never fetched from an address; give a PIL image")
    if not isinstance(image, Image):
        raise TypeError(
            f"an image must be a PIL image, not {type(image).__name__}; "
            "use Image.open for a file, or Image.fromarray for an array"
        )
    size = f"an image is {image.width:,} by {image.height:,} pixels"
    if image.width * image.height > MAX_PIXELS:
        raise ValueError(
            f"{size}, and the limit is {MAX_PIXELS:,} in all; scale it down with Image.thumbnail"
        )
    if not 0 < max(image.size) <= MAX_ASPECT_RATIO * min(image.size):
        raise ValueError(
            f"{size}; its long side must be 1 to {MAX_ASPECT_RATIO} times its short one"
        )
    return image


def _as_rgb(image: Image) -> Image:
    from PIL import ImageOps

    try:
        rgb = ImageOps.exif_transpose(image).convert("RGB")
    except (OSError, ValueError, SyntaxError, AssertionError) as error:  # the last if it is closed
        raise ValueError(f"could not read an image; is it damaged or closed? {error!r}") from error
    rgb.info.clear()
    return rgb

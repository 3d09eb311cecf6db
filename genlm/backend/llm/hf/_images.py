"""Encodes images with the tower of a model that its user may change."""

from .._images.encoder import ImageEncoder, PromptImage
from .._images.source import ImageSource
from .._inputs import Input
from ._follower import TorchFollower
from ._weight_watch import unwatched


class FollowedEncoder(ImageEncoder):
    """What a pass of the tower itself does to the model counts as no change of it."""

    def __init__(self, source: ImageSource, follower: TorchFollower) -> None:
        super().__init__(source)
        self._follower = follower

    def encode(self, image: PromptImage) -> list[Input]:
        try:
            with unwatched():
                return super().encode(image)
        finally:
            self._follower.after_encoding()

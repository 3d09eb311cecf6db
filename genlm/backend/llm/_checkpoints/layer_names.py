"""Matches the layer names in a saved file with those of a loaded model."""

import re
from collections import defaultdict
from collections.abc import Iterable

# Containers that frameworks, their versions and wrappers add, drop or reorder.
_CONTAINERS = {"model", "language_model", "text_model", "transformer", "_orig_mod", "module"}
_OTHER_MEDIA = re.compile(
    r"(^|\.)((vision|audio)_(tower|model|encoder|embed_tokens)|visual|embed_(vision|audio)"
    r"|multi_modal_projector|mm_projector)\."
)


def is_for_other_media(name: str) -> bool:
    """Whether a weight belongs to an image or audio encoder, which text never passes through."""
    return _OTHER_MEDIA.search(name) is not None


class LayerNames:
    """The names of a model's layers."""

    def __init__(self, names: Iterable[str]) -> None:
        self._by_short_name: dict[str, list[str]] = defaultdict(list)
        for name in names:
            self._by_short_name[_shorten(name)].append(name)

    def find(self, saved_name: str) -> str | None:
        """The model's name for a layer, if just one layer can be meant."""
        names = self._by_short_name.get(_shorten(saved_name), [])
        if saved_name in names:
            return saved_name
        outermost = [n for n in names if not any(n.startswith(f"{other}.") for other in names)]
        return outermost[0] if len(outermost) == 1 else None


def _shorten(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _CONTAINERS)

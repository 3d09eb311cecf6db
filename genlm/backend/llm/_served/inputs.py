"""Adds and removes each client's images and soft prompts, on the server."""

import asyncio
import json
from collections import Counter
from collections.abc import Mapping
from typing import Any

import msgspec
import torch

from .._calls.inputs import InputStore
from .._calls.validation import MAX_IDS
from .._tokens import TOKEN_BYTES, pack, unpack
from ..base import AsyncLM
from .protocol import MAX_INPUT, MAX_PIXELS, ImagePrompt, Request

ADDS = "add_images", "add_embeddings"
_ADDS_AT_ONCE = 2  # each takes a thread, and many times its pixels in memory
# The image processor's options that a client may set. Others can make it take any time or memory.
_SWITCHES = "do_image_splitting", "do_pan_and_scan", "crop_to_patches"


class ClientStores:
    """A store for each client with its copies, while any of them is connected."""

    def __init__(self, models_own: InputStore) -> None:
        self.turns = asyncio.Semaphore(_ADDS_AT_ONCE)
        self._models_own = models_own
        self._stores: dict[str, InputStore] = {}
        self._connections: Counter[str] = Counter()

    def join(self, client: str) -> InputStore:
        if client not in self._stores:
            self._stores[client] = self._models_own.sibling()
        self._connections[client] += 1
        return self._stores[client]

    def leave(self, client: str) -> None:
        self._connections[client] -= 1
        if not self._connections[client]:
            del self._connections[client]
            self._stores.pop(client).clear()


class ClientInputs:
    """Carries out one connection's requests. Adds run apart from the server's event loop."""

    def __init__(self, lm: AsyncLM, stores: ClientStores, client: str) -> None:
        self.store = stores.join(client)
        self._lm, self._stores, self._client = lm, stores, client
        self._upload = bytearray()
        self._last_add: tuple[int, list[int]] | None = None  # its number, and its ids

    async def carry_out(self, request: Request) -> bytes | None:
        """Do not cancel an add: its thread would go on, and leave the inputs in the store."""
        match request.action:
            case "upload_input":
                self._append(request)
            case "remove_inputs":
                if len(request.data) > MAX_IDS * TOKEN_BYTES:
                    raise ValueError(f"a server removes at most {MAX_IDS:,} ids at a time")
                self.store.remove(unpack(request.data))
            case "cancel_add":
                last, self._last_add, self._upload = self._last_add, None, bytearray()
                if last is not None and last[0] == request.number:
                    self.store.remove(last[1])
            case _:
                upload, self._upload = self._upload, bytearray()
                add = self._add_images if request.action == "add_images" else self._add_embeddings
                async with self._stores.turns:
                    self._last_add = request.number, await asyncio.to_thread(add, upload)
                return pack(self._last_add[1])
        return None

    def close(self) -> None:
        self._upload = bytearray()
        self._stores.leave(self._client)

    def _append(self, request: Request) -> None:
        if not request.offset:
            self._upload = bytearray()
        if request.offset != len(self._upload) or request.offset + len(request.data) > MAX_INPUT:
            self._upload = bytearray()
            raise ValueError(f"an upload is out of order, or has over {MAX_INPUT >> 20} MiB")
        self._upload += request.data

    def _add_embeddings(self, upload: bytearray) -> list[int]:
        self.store.check_may_add()
        info = self._lm._front.info
        dtype, size = getattr(torch, info.dtype), info.embedding_size or 1
        if not upload or len(upload) % (size * dtype.itemsize):
            raise ValueError("the embeddings are malformed")
        return self.store.add_embeddings(torch.frombuffer(upload, dtype=dtype).view(-1, size))

    def _add_images(self, upload: bytearray) -> list[int]:
        self._lm._front.batcher.freshness.check()
        load_encoder = self._lm._image_encoder
        encoder = self.store.encoder(load_encoder)
        from PIL import Image

        try:
            prompt = msgspec.msgpack.decode(upload, type=ImagePrompt)
            options = dict(json.loads(prompt.options))
        except (ValueError, TypeError, RecursionError, msgspec.DecodeError) as error:
            raise ValueError(f"the images are malformed: {error}") from None
        if sum(each.width * each.height for each in prompt.images) > MAX_PIXELS:
            raise ValueError(f"a server takes images of at most {MAX_PIXELS:,} pixels in all")
        if any(len(each.rgb) != 3 * each.width * each.height for each in prompt.images):
            raise ValueError("the images are malformed: their sizes do not fit their pixels")
        for name, value in options.items():
            _check_option(name, value, encoder.default("size"))
        images = [Image.frombytes("RGB", (p.width, p.height), p.rgb) for p in prompt.images]
        return self.store.add_images(load_encoder, prompt.text, images, options)


def _check_option(name: str, value: object, own_size: Any) -> None:
    own = {key: limit for key, limit in dict(own_size or {}).items() if limit}
    is_smaller = (
        isinstance(value, Mapping)
        and value.keys() == own.keys()
        and all(type(value[key]) is int and 0 < value[key] <= own[key] for key in own)
    )
    if not (is_smaller if name == "size" else name in _SWITCHES and isinstance(value, bool)):
        raise ValueError(
            f"a server does not take {name}={value!r} for its image processor, but only a size "
            f"within its own ({own}), and True or False for {', '.join(_SWITCHES)}"
        )

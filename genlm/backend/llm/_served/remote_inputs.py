"""Sends a server images, as plain pixels, and soft prompts."""

from __future__ import annotations

import json
import threading
from collections.abc import Mapping, Sequence
from typing import Any, cast

import msgspec
import numpy as np
import torch
from numpy.typing import NDArray

from .._calls.input_checks import InputFinder, check_embeddings, distinct_inputs
from .._calls.inputs import InputStore, input_ids
from .._calls.validation import MAX_IDS, TokenIds
from .._images.loading import load_images
from .._inputs import as_ranges
from .._schedule.engine import AnyBatch, Engine, ModelInfo
from .._tokens import pack, unpack
from .engine import RemoteEngine
from .protocol import MAX_IMAGES, MAX_INPUT, MAX_PIXELS, MAX_TEXT, Action, ImagePrompt, Pixels
from .uploads import PIECE_BYTES, RemoteAdapters


class RemoteInputs(InputStore):
    """A client's inputs. Only the server knows them all, since the client's copies add some too."""

    def __init__(
        self, adapters: RemoteAdapters, engine: Engine, info: ModelInfo, max_bytes: int
    ) -> None:
        super().__init__(engine, info, max_bytes)
        self._adapters, self._remote = adapters, cast(RemoteEngine, engine)
        self.finder = InputFinder(_read_spans)
        self._uploading = threading.RLock()  # the server keeps one input for each connection

    def add_embeddings(self, embeddings: object) -> list[int]:
        self.check_may_add()
        values = check_embeddings(embeddings, self._info).view(torch.uint8).numpy()
        return self._send("add_embeddings", values.reshape(-1).data)

    def add_images(
        self, load_encoder: object, text: str, images: object, options: Mapping[str, Any]
    ) -> list[int]:
        self.check_may_add()
        if not isinstance(text, str):
            raise TypeError(f"the text must be a str, not {type(text).__name__}")
        if len(text) > MAX_TEXT or (isinstance(images, list | tuple) and len(images) > MAX_IMAGES):
            raise ValueError(
                f"a server takes prompts of at most {MAX_TEXT:,} characters and {MAX_IMAGES} images"
            )
        pixels = [Pixels(*i.size, memoryview(i.tobytes())) for i in load_images(images, MAX_PIXELS)]
        prompt = ImagePrompt(text, pixels, json.dumps(options).encode())
        return self._send("add_images", memoryview(msgspec.msgpack.encode(prompt)))

    def remove(self, token_ids: TokenIds) -> None:
        if len(ids := input_ids(token_ids)) > MAX_IDS:
            raise ValueError(f"a server removes at most {MAX_IDS:,} ids at a time")
        self._remote.request("remove_inputs", data=pack(ids))

    def attach(
        self, batch: AnyBatch, windows: Sequence[range | None] = (), among: object = None
    ) -> None:
        """Have the batch's pin hold its inputs. The server checks them."""
        if spans := self.finder.find(batch.contexts):
            batch.adapter = self._adapters.with_inputs(batch.adapter, sorted(spans))

    def check_may_add(self) -> None:
        if self._info.embedding_size is None:
            self._remote.request("add_embeddings")  # which raises with the server's cause

    def _send(self, action: Action, content: memoryview) -> list[int]:
        if len(content) > MAX_INPUT:
            raise ValueError(f"a server takes at most {MAX_INPUT >> 20} MiB in one add; split it")
        engine, number = self._remote, next(self._remote.ids)
        with self._uploading:
            try:
                for offset in range(0, len(content), PIECE_BYTES):
                    piece = content[offset : offset + PIECE_BYTES]
                    engine.request("upload_input", offset=offset, data=piece)
                return list(unpack(engine.request(action, number=number)).tolist())
            except BaseException:
                engine.request_without_waiting("cancel_add", number=number)
                raise


def _read_spans(ids: NDArray[np.int32]) -> set[tuple[int, int]]:
    """The ranges of the inputs' ids among these."""
    return {(span.start, span.stop) for span in as_ranges(distinct_inputs(ids))}

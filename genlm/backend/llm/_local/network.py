"""The interface between the in-process runner and a model in torch or MLX."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, Protocol, Self, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from .._reduce.reduce import Indices
from .._schedule.engine import ModelInfo
from .inputs import HeldInputs, InputKind, Runs, reach
from .lora import Adapters


class ArrayLike(Protocol):
    """What torch's tensors and MLX's arrays have in common."""

    @property
    def shape(self) -> tuple[int, ...]: ...

    @property
    def nbytes(self) -> int: ...

    def __getitem__(self, index: int | None, /) -> Self: ...


Array = TypeVar("Array", bound=ArrayLike)
Pool = dict[int, list[Array]]  # by layer: keys and values, each [slots, key heads, size]


class UnsupportedModelError(ValueError):
    """The model does something that a strategy can't reproduce."""


# What a model's code raises when it is called in a way that it was not written for.
PROBE_ERRORS = (
    AssertionError,
    AttributeError,
    LookupError,
    RuntimeError,
    TypeError,
    ValueError,
)
_LATE = 512  # tokens before their end, within which a sampler's contexts mostly part
SAMPLE_TOKENS = [list(range(3, 11))]  # on which a model is compared with its copy


class Branch(NamedTuple):
    """Tokens of one context that are next to each other in a packed step."""

    adapter_id: int
    path: Indices  # the slot of each position of the context, up to the last of these tokens
    positions: Indices  # ascending
    runs: Runs = ()


@dataclass
class Packed:
    """The tokens of many contexts as one sequence, in which each attends to its own path."""

    branches: list[Branch]
    tokens: Indices
    positions: Indices
    slots: Indices  # where each token's KV goes
    adapter_ids: Indices
    pool_size: int


class CodeTraits(NamedTuple):
    """What is known of how a user's hooks, patches and classes treat the tokens of a step."""

    is_unread: bool = False  # some of it could not be followed, so only its logits can tell
    reads_positions: bool = False  # it acts by a token's place in the step, or by the step's shape
    reads_batch: bool = False  # that goes for the batch axis, so contexts must run alone


def shared_length(one: Indices, other: Indices) -> int:
    """How many leading slots two paths share. Once they have parted, they never meet again."""
    size = min(len(one), len(other))
    start = size - _LATE
    if start <= 0 or one[start] != other[start]:
        start = 0
    return start + int(np.count_nonzero(one[start:size] == other[start:size]))


def visibility(branches: Sequence[Branch]) -> tuple[Indices, Indices, NDArray[np.bool_]]:
    """Return the slots that the branches read, those slots' positions, and an attention mask.

    The mask is [tokens, slots], and shows each token only its own context.
    """
    if len(branches) == 1:
        _, path, positions, runs = branches[0]
        depths = np.arange(len(path))
        return path, depths, depths <= (reach(runs, positions) if runs else positions)[:, None]
    # Only what follows the prefix common to all differs between the branches.
    lead = branches[0].path
    for branch in branches:
        lead = lead[: shared_length(lead, branch.path)]
    shared = len(lead)
    tails = [branch.path[shared:] for branch in branches]
    slots, columns = np.unique(np.concatenate(tails), return_inverse=True)
    slots = np.concatenate([lead, slots])
    columns += shared
    depths = np.arange(len(slots))
    depths[columns] = np.concatenate([np.arange(shared, len(b.path)) for b in branches])
    on_path = np.zeros((len(branches), len(slots)), dtype=np.bool_)
    on_path[:, :shared] = True
    on_path[np.repeat(np.arange(len(branches)), [len(tail) for tail in tails]), columns] = True
    last = np.concatenate([reach(b.runs, b.positions) if b.runs else b.positions for b in branches])
    mask = np.repeat(on_path, [len(branch.positions) for branch in branches], axis=0)
    return slots, depths, mask & (depths <= last[:, None])


def plain_attributes(owner: object, without: Collection[str] = ()) -> str:
    """An object's flags, numbers and names, as text that differs if one of them does."""

    def is_plain(value: object) -> bool:
        if isinstance(value, dict | list | tuple):
            return all(map(is_plain, value.values() if isinstance(value, dict) else value))
        return value is None or isinstance(value, int | float | str)

    return repr([(k, v) for k, v in vars(owner).items() if k not in without and is_plain(v)])


class Network(ABC, Generic[Array]):
    """One model, behind the calls that the strategies need.

    A step runs the model's layers, its *trunk*, once. The head then runs for one chunk of `rows` at
    a time, as the logits are read, which must be before the next step. `rows` are indices into the
    step's flattened tokens.
    """

    info: ModelInfo  # the runner fills in the kind of KV reuse
    adapters: Adapters[Array]
    inputs = HeldInputs()  # the runner puts its own here
    # Of a learned prompt. Steps that keep KV must put it first themselves, as the ids below 0.
    prompt_length = 0
    array_type: type[Array]
    default_kv_bytes = 2 << 30
    default_step_size = 2048
    # How much pool to reserve at once, where memory costs nothing until it is written.
    lazy_bytes = 0
    # Past this length a token's KV depends on how long the whole context is.
    stable_length: int
    # Whether the head may be run apart from the layers. The self-check turns it off if not.
    split_head = True

    # What the self-check needs to know.
    structure: int  # a hash of all but the weights' values, the code that it calls included
    has_custom_code: bool  # a class, a hook or a patch from outside the known libraries
    is_low_precision: bool
    on_cpu: bool
    logits_dtype: torch.dtype | None = None  # if `reference` returns a wider one
    why_only_whole_passes: str | None = None
    window = 0  # of its sliding attention, if that is known

    _pool: Pool[Array]

    # Set while the model is being called for a chunk of rows.
    _trunk_output: object = None
    _select: Callable[[Array], Array] | None = None
    # Of the last step: [contexts, length, size] states, how many tokens, and the last chunk's rows.
    _hidden: Any = None
    _chunk: tuple[int, Indices]

    @property
    def tolerance(self) -> float:
        """The error, as a share of the logits' spread, that rounding may cause in any model."""
        if self.is_low_precision:
            return 0.08
        return 5e-5 if self.on_cpu else 1e-2  # an accelerator may multiply in TF32

    @abstractmethod
    def reference(self, tokens: Indices) -> torch.Tensor:
        """[contexts, length, vocabulary] logits from the model's ordinary forward pass."""

    @abstractmethod
    def run_batch(
        self,
        tokens: Indices,
        adapter_id: int,
        rows: list[Indices],
        start: int | None,
        state: object,
        runs: Sequence[Runs] = (),
    ) -> tuple[Iterator[torch.Tensor], object]:
        """Run [contexts, length] tokens, and return the model's own cache after them.

        `state` is that cache after `start` tokens, and is used up. `start=None` makes no cache.
        `runs` are those of each context, if any has some.
        """

    @abstractmethod
    def run_packed(self, packed: Packed, rows: list[Indices]) -> Iterator[torch.Tensor]:
        """Run packed tokens against the pool, which grows to `packed.pool_size` slots."""

    def run_hybrid(
        self, packed: Packed, contexts: int, rows: list[Indices], state: object
    ) -> tuple[Iterator[torch.Tensor], object]:
        """Run as many packed tokens for each context, and return the recurrent state after them.

        Attention uses the pool. `state` is that of the recurrent layers before, and is used up.
        """
        raise UnsupportedModelError("its recurrent state can't be kept apart from its KV")

    def why_no_inputs(self, kind: InputKind) -> str | None:
        """What rules a kind of input out before any trial."""
        return "it reads only text"

    def embed(self, tokens: Indices) -> torch.Tensor:
        """The embeddings of text. Needed only if it may take inputs."""
        raise NotImplementedError

    def pool_bytes(self) -> int:
        return sum(array.nbytes for layer in self._pool.values() for array in layer)

    def release_pool(self) -> None:
        self._pool.clear()

    @contextlib.contextmanager
    def spare_pool(self) -> Iterator[None]:
        """Use an empty pool, and leave the KV that is kept as it is."""
        kept, self._pool = self._pool, {}
        try:
            yield
        finally:
            self._pool = kept

    def read_custom_code(self) -> CodeTraits:
        """Find out what can be known of the user's code without comparing logits."""
        return CodeTraits(is_unread=True)

    @abstractmethod
    def join(self, arrays: list[Array]) -> Array:
        """A new array with these along its first axis."""

    @abstractmethod
    def separate(self, array: Array) -> list[Array]:
        """The inverse of `join`, into arrays of one entry that share no memory."""

    @abstractmethod
    def find_layer(self, name: str) -> tuple[str, int, int] | None:
        """Find the layer that an adapter calls `name`, and return its name here and its two widths.

        Only linear layers and the input embedding are found.
        """

    @abstractmethod
    def find_parameter(self, name: str) -> torch.Tensor | None:
        """The parameter that an adapter calls `name`."""

    @abstractmethod
    def adapt(self, name: str) -> None:
        """From now on, add `adapters.updates` to that layer's output."""

    @abstractmethod
    def upload(self, name: str, weight: torch.Tensor) -> Array:
        """Copy a float32 adapter matrix to the device of the layer `name`."""

    def hidden_states(self) -> torch.Tensor:
        """The hidden states for the chunk of logits that was last yielded."""
        if self.info.hidden_size is None:  # the model has changed since it was loaded
            raise UnsupportedModelError("this model's hidden states can't be told from its logits")
        tokens, chunk = self._chunk
        # Prompt tuning puts its own positions first.
        states = self._take_rows(self._hidden[:, -(tokens // len(self._hidden)) :], chunk)
        return self._as_tensor(states)

    def reread_weights(self, parameter_ids: Collection[int]) -> None:
        """Drop any copies of these parameters, which have been written to."""

    def applies_lora_weight(self, weight: torch.Tensor) -> bool:
        """Whether the model itself applies the peft adapter that this weight belongs to."""
        return False

    def prepack(self) -> None:
        """Copy weights into a faster layout, if there is one."""

    @abstractmethod
    def close(self) -> None:
        """Let go of the weights now, not at the next garbage collection."""

    @abstractmethod
    def _take_rows(self, batch: Array, rows: Indices) -> Array:
        """[contexts, length, size] -> [rows, size]"""

    @abstractmethod
    def _as_tensor(self, array: Array) -> torch.Tensor: ...

    def _run(
        self, call_model: Callable[[], Array], adapter_ids: Indices, rows: list[Indices]
    ) -> Iterator[Array]:
        """The logits of each chunk of rows. The model is called for each, and runs its layers once.

        Going through the model's own code keeps whatever it does to its logits.
        """
        trunk_output = None

        def call(chunk: Indices) -> Array:
            nonlocal trunk_output

            def select(hidden: Array) -> Array:
                self.adapters.route(adapter_ids[chunk])
                return self._take_rows(hidden, chunk)[None]

            self.adapters.route(adapter_ids)
            self._trunk_output, self._select = trunk_output, select if self.split_head else None
            try:
                return call_model()
            finally:
                trunk_output, self._trunk_output, self._select = self._trunk_output, None, None

        logits = call(rows[0] if rows else np.zeros(1, dtype=np.int64))

        def chunks() -> Iterator[Array]:
            for index, chunk in enumerate(rows):
                self._chunk = len(adapter_ids), chunk
                if trunk_output is None:
                    yield self._take_rows(logits, chunk)
                else:
                    yield call(chunk)[0] if index else logits[0]
            self._hidden = None

        return chunks()

    def _run_trunk(self, trunk: Callable[..., object], *args: object, **kwargs: object) -> object:
        """Call the trunk once in a step, and return its output for the current chunk's rows."""
        output = trunk(*args, **kwargs) if self._trunk_output is None else self._trunk_output
        self._hidden = self._hidden_of(output)
        if self._select is None:
            return output
        self._trunk_output = output
        return self._select_hidden(output, self._select)

    def _check_copy(self, logits: torch.Tensor | None, originals: torch.Tensor) -> None:
        """Raise unless the copy's logits for `SAMPLE_TOKENS` are those of the user's object."""
        limit = max(self.tolerance, 1e-3) * originals.std()
        if logits is None or (logits - originals).std() > limit:
            raise UnsupportedModelError(
                "a patched class treats the backend's copy of the model differently, as code like "
                "`self is layer` does; mark such a layer with an attribute, and test for that"
            )

    def _hidden_of(self, trunk_output: object) -> object:
        return trunk_output

    def _note_hidden_size(self) -> None:
        """Set `info.hidden_size` from the last step's trunk output.

        An output that is as wide as the logits means that the trunk includes the head, and so gives
        no hidden states.
        """
        if (
            getattr(self._hidden, "ndim", 0) == 3
            and self._hidden.shape[2] != self.info.num_embeddings
        ):
            self.info = self.info._replace(hidden_size=self._hidden.shape[2])

    def _select_hidden(self, trunk_output: Any, select: Callable[[Array], Array]) -> object:
        """The trunk's output, with `select` applied to its hidden states."""
        return select(trunk_output)

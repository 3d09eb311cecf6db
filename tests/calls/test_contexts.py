"""A context is packed as it is now, whatever was packed before."""

import random
import sys
import tracemalloc
from array import array
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm import _recent as recent
from genlm.backend.llm._calls import contexts
from genlm.backend.llm._calls.contexts import ContextPacker

from ..support.prefixes import forgetting_after, tokens_of

LIMIT, LENGTH = 30_000, 1000
FORMS = {
    "list": list,
    "tuple": tuple,
    "int32": lambda ids: np.array(ids, np.int32),
    "int64": np.array,
    "uint16": lambda ids: np.array(ids, np.uint16),
    "big-endian": lambda ids: np.array(ids, ">i4"),
    "strided": lambda ids: np.repeat(np.array(ids, np.int32), 2)[::2],
    "objects": lambda ids: np.array(ids, object),
    "tensor": torch.tensor,
    "array": lambda ids: array("i", ids),
    "NumPy ints": lambda ids: list(np.array(ids)),
}
CHANGEABLE = ["list", "int32", "int64", "tensor"]


def packed(packer, ids):
    return packer.pack(ids, len(ids))


def knowing(ids):
    """A packer that has met these ids often."""
    packer = ContextPacker(LIMIT)
    for _ in range(3):
        packed(packer, ids)
    return packer


def context(length=LENGTH):
    return random.Random(0).choices(range(2, LIMIT), k=length)


@given(st.integers(0, 2**32), st.sampled_from([3, 10_000]))
def test_relatives_in_any_form_are_packed_as_they_are(seed, lookups):
    rng, packer, known = random.Random(seed), ContextPacker(LIMIT), [context(635)]
    with forgetting_after(lookups):
        for _ in range(40):
            ids = rng.choice(known[-4:]) + [rng.randrange(3)] * rng.choice([0, 1, 1, 3, 130])
            if rng.random() < 0.3:
                ids[rng.randrange(len(ids))] = rng.randrange(LIMIT)
            known.append(ids)
            form = FORMS[rng.choice(["list"] * 8 + list(FORMS))]
            assert packed(packer, form(ids)) == tokens_of(ids)


@pytest.mark.parametrize("form", CHANGEABLE)
def test_a_change_in_place_at_any_position_is_seen(form):
    ids = FORMS[form](context())
    packer = knowing(ids)
    for at in range(LENGTH):
        before, ids[at] = ids[at] if form == "list" else int(ids[at]), 1
        assert packed(packer, ids) == tokens_of(list(map(int, ids)))
        ids[at] = before


def test_a_tensor_among_the_ids_may_change():
    ids = context()
    ids[301] = torch.tensor(5)
    packer = knowing(ids)
    ids[301] += 1
    assert packed(packer, ids) == tokens_of(list(map(int, ids)))


@pytest.mark.parametrize("form", ["list", "int32", "int64", "tensor"])
@pytest.mark.parametrize("at", [0, 301, 895, 896, LENGTH - 1])
@pytest.mark.parametrize("bad", [-1, LIMIT, 2**32 + 5])
def test_an_id_out_of_range_is_named_wherever_it_is(form, at, bad):
    ids = context()
    packer = knowing(FORMS[form](ids))
    ids[at] = 2**31 - 1 if form == "int32" and bad > LIMIT else bad
    with pytest.raises(ValueError, match=f"token id {ids[at]} in the context is out of range"):
        packed(packer, FORMS[form](ids))


@pytest.mark.parametrize("at", [0, 301, LENGTH - 1])
@pytest.mark.parametrize("bad", [True, 2.5, None, "a", [1], np.ones(2), torch.ones(2)], ids=repr)
def test_what_is_no_id_is_refused_wherever_it_is(at, bad):
    ids = context()
    packer = knowing(ids)
    ids[at] = bad
    with pytest.raises(TypeError, match="flat sequence of integer token ids"):
        packed(packer, ids)


@pytest.mark.parametrize("form", CHANGEABLE)
def test_a_growing_context_is_packed_whole_only_at_first(form, monkeypatch):
    ids, counts, pack_counted = context(6000), [], contexts.pack_counted
    packer = knowing(FORMS[form](ids[:5000]))

    def counting(some, *rest):
        counts.append(len(some))
        return pack_counted(some, *rest)

    monkeypatch.setattr(contexts, "pack_counted", counting)
    prefixes = [packed(packer, FORMS[form](ids[:n])).prefix for n in range(5001, 5300)]
    assert len(set(map(id, prefixes))) == 3
    assert counts == ([128, 128] if form == "list" else [5120, 5248])


def test_threads_that_share_a_prefix_get_their_own_suffixes():
    prompt = context()
    packer = knowing(prompt)

    def run(n):
        relatives = [prompt + [n] * (step % 40) for step in range(500)]
        return all(packed(packer, ids) == tokens_of(ids) for ids in relatives)

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(run, range(4)))


@pytest.mark.parametrize("form", ["list", "int32"])
def test_a_prefix_that_looks_like_an_older_one_takes_its_place(form, monkeypatch):
    ids = FORMS[form](context())
    packer = knowing(ids)
    ids[301] = 1
    for _ in range(2):
        packed(packer, ids)
    monkeypatch.setattr(contexts, "pack_counted", None)
    assert packed(packer, ids) == tokens_of(ids)


def test_the_lists_that_are_kept_count_towards_the_limit(monkeypatch):
    monkeypatch.setattr(recent, "_BYTES", 1 << 20)
    packer, rng = ContextPacker(LIMIT), np.random.default_rng(0)
    tracemalloc.start()
    for _ in range(200):
        ids = rng.integers(LIMIT, size=2000).tolist()
        packed(packer, ids), packed(packer, ids)
    kept, _ = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert kept < 4 << 20


def test_the_limit_may_be_a_numpy_integer():
    packer = ContextPacker(np.int64(LIMIT))  # as after `resize_token_embeddings(ids.max() + 1)`
    assert packed(packer, [LIMIT - 1]) == tokens_of([LIMIT - 1])
    with pytest.raises(ValueError, match="out of range"):
        packed(packer, [LIMIT])


def test_a_new_packer_has_no_type_left_to_compile():
    """msgspec 0.19 crashes if a second thread uses a type that the first is still compiling."""
    packer, modules = ContextPacker(LIMIT), set()
    before = sys.getprofile()
    sys.setprofile(lambda frame, *_: modules.add(frame.f_globals["__name__"]))
    try:
        packed(packer, [1, 2, 3])
    finally:
        sys.setprofile(before)
    assert not [name for name in modules if name.startswith(("msgspec", "typing"))]

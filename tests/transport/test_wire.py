"""What crosses the wire for a context, and that the engine gets the same context back."""

import random

import numpy as np
from hypothesis import given
from hypothesis import strategies as st

from genlm.backend.llm._reduce.ops import ROW, Generate
from genlm.backend.llm._wire import Decoder, Encoder, Packet, decoder, encode

from ..support.batches import batch_of
from ..support.prefixes import forgetting_after, prefixes_of


class Wire:
    def __init__(self):
        self.encoder, self.decoder = Encoder(), Decoder()

    def send(self, contexts, op=ROW, masks=None):
        """Returns the size of the message."""
        sent = batch_of(contexts, op)
        sent.masks, sent.adapter = masks or sent.masks, None
        payload = encode(self.encoder.encode([sent]))
        packet = decoder(Packet)(payload)
        self.decoder.keep(packet)
        assert list(map(self.decoder.decode, packet.batches)) == [sent]
        self.decoder.forget(packet)
        return len(payload)


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_contexts_arrive_whole_however_soon_prefixes_are_forgotten(seed, lookups):
    rng, wire, known = random.Random(seed), Wire(), [[1]]
    with prefixes_of(2), forgetting_after(lookups):
        for _ in range(30):
            batch = [
                rng.choice(known[-9:]) + [rng.randrange(2)] * rng.randrange(4) for _ in range(5)
            ]
            wire.send(batch)
            known += batch
            assert len(wire.decoder.blobs) <= 2 * (lookups + 2 * len(batch)) + 1


def test_the_bytes_of_a_step_do_not_grow_with_length():
    def bytes_per_step(length):
        """Over more steps than a prefix lasts."""
        wire, ids = Wire(), np.random.default_rng(0).integers(50_000, size=(8, length + 140))
        wire.send(ids[:, :length])
        return max(wire.send(ids[:, : length + step]) for step in range(1, 140))

    assert bytes_per_step(300) == bytes_per_step(300 + 200 * 128) < 8 * 600


@given(st.integers(0, 2**32), st.integers(0, 12))
def test_masks_biases_and_grammars_arrive_whole_and_are_sent_once_while_in_use(seed, lookups):
    rng, wire = random.Random(seed), Wire()
    blobs = [bytes([n]) * 1000 for n in range(6)]

    def send(bias, grammar, *masks):
        op = Generate(1.0, 0, 1.0, 0.0, bias, 5, b"", (), grammar=grammar or b"")
        return wire.send([[1]] * len(masks), op, list(masks))

    with forgetting_after(lookups):
        for _ in range(30):
            send(*rng.choices([*blobs, None], k=5))
    send(*blobs)
    assert send(*blobs) < 1000

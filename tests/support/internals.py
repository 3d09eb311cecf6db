"""The tests' way into a model's private parts, so that a rename there is one edit here."""

import contextlib

from genlm.backend.llm._images.encoder import ImageEncoder


def adapter_names(lm):
    return list(lm._front.adapters._by_name)


def audit(lm):
    """Assert that an idle model holds nothing of any call, and that its caches add up."""
    lm._front.batcher.audit()
    if hasattr(lm, "served"):
        audit(lm.served)


def queue_of(lm):
    return lm._front.batcher._queue


def draws_of(lm):
    return lm._front.draws


def engine_of(lm):
    return lm._engine


def runner_of(lm):
    """What runs the steps of an in-process backend."""
    return engine_of(lm).runner


@contextlib.contextmanager
def overlapping(lm, overlaps=True):
    """Have an idle vLLM engine overlap its steps for a while, as it would on a GPU, or not."""
    engine = engine_of(lm)
    before = engine.report.overlaps
    assert engine.allow_overlap(overlaps) == overlaps
    try:
        yield
    finally:
        engine.allow_overlap(before)


def on_workers(lm, method, *args):
    """Call a method on each of vLLM's workers, and return their results."""
    return engine_of(lm).on_workers(method, *args)


@contextlib.contextmanager
def checks_of(lm):
    """A list that grows each time that an in-process backend looks for changes to its model."""
    freshness, checks = lm._front.batcher.freshness, []
    catch_up = freshness.catch_up
    freshness.catch_up = lambda: checks.append(catch_up())
    try:
        yield checks
    finally:
        freshness.catch_up = catch_up


def loaded_inputs(lm):
    """A function that gives the ids of the inputs loaded from now on that the engine still has."""
    engine, loaded = engine_of(lm), []
    load, unload = engine.load_inputs, engine.unload_input
    engine.load_inputs = lambda inputs: (load(inputs), loaded.extend(each.ids for each in inputs))
    engine.unload_input = lambda ids: (unload(ids), ids in loaded and loaded.remove(ids))
    return lambda: engine.call(lambda: None) or engine.call(loaded.copy)


def encoded_images(monkeypatch):
    """A list that grows each time that a vision tower runs."""
    encoded, encode = [], ImageEncoder.encode
    monkeypatch.setattr(ImageEncoder, "encode", lambda *args: encoded.append(1) or encode(*args))
    return encoded

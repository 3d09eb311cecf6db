"""Time building a trie over gpt2's vocabulary and reducing weights with it.

    python -m benchmarks trie --incumbent PYTHON

PYTHON is the interpreter of an environment that holds genlm-backend 0.3.1 from PyPI. Each
implementation runs this file in a process of its own, on the same weights.

Times are the best of 3 builds and 7 reductions, and each result is checked by brute force. The
speed-up sets our slower variant against the incumbent's faster one.
"""

import json
import subprocess
import sys
import time
from collections import defaultdict
from pathlib import Path

import numpy as np

REPOSITORY = Path(__file__).resolve().parents[2]
BATCH = 32
BUILDS = 3
REDUCTIONS = 7


def best_ms(repeats, function, *args):
    """Return the shortest time, which leaves out warm-up and compilation, and the last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = function(*args)
        times.append(time.perf_counter() - start)
    return 1000 * min(times), result


def brute_force(vocab, weights):
    """Return the sums and maxima, by row, for each prefix of a token."""
    members = defaultdict(list)
    for token in vocab:
        for end in range(len(token) + 1):
            members[token[:end]].append(token.token_id)
    columns = np.ascontiguousarray(weights.T, dtype=np.float64)
    return {
        "sum": {prefix: columns[ids].sum(0) for prefix, ids in members.items()},
        "max": {prefix: columns[ids].max(0) for prefix, ids in members.items()},
    }


def check(trie, result, weights, expected):
    positions, leaves = np.asarray(trie.idx_to_leaf).T
    np.testing.assert_allclose(result[:, leaves], weights[:, positions], rtol=1e-6)
    inner = [node for node, edges in enumerate(trie.children) if edges]
    assert len(inner) == len(expected)
    wanted = np.stack([expected[bytes(trie.node2prefix[node])] for node in inner], axis=1)
    np.testing.assert_allclose(result[:, inner], wanted[: len(result)], rtol=1e-3)


def measure():
    """Time whichever `genlm.backend` this interpreter imports."""
    import torch
    from transformers import AutoTokenizer

    from genlm.backend import tokenization, trie

    vocab, _ = tokenization.decode_vocab(AutoTokenizer.from_pretrained("gpt2"))
    logits = np.random.default_rng(0).normal(0, 3, (BATCH, len(vocab)))
    ws = torch.from_numpy(logits).softmax(-1).float()
    weights = ws.numpy()
    expected = brute_force(vocab, weights)
    builders = {
        "sequential": lambda: trie.TokenCharacterTrie(vocab),
        "parallel": lambda: trie.ParallelTokenCharacterTrie(vocab, device="cpu"),
    }
    times = {}
    for variant, build in builders.items():
        ms = times[variant] = {}
        ms["build"], built = best_ms(BUILDS, build)
        for op in ("sum", "max"):
            batched = getattr(built, f"batch_weight_{op}")
            ms[f"{op}, batch of {BATCH}"], result = best_ms(REDUCTIONS, batched, ws)
            check(built, result, weights, expected[op])
        for op in ("sum", "max"):
            single = getattr(built, f"weight_{op}")
            ms[f"{op}, one row"], result = best_ms(REDUCTIONS, single, ws[0])
            check(built, result[None], weights[:1], expected[op])
    return {"source": trie.__file__, "times": times}


def run(python, *, ours):
    # -P keeps this folder and the working directory off the import path.
    output = subprocess.check_output([python, "-P", "-W", "ignore", __file__])
    report = json.loads(output.splitlines()[-1])
    if Path(report["source"]).resolve().is_relative_to(REPOSITORY / "genlm") != ours:
        sys.exit(f"{python} imported the wrong implementation: {report['source']}")
    return report["times"]


def add_arguments(parser):
    parser.add_argument("--incumbent", metavar="PYTHON", help="interpreter to compare against")


def main(args):
    ours = run(sys.executable, ours=True)
    theirs = run(args.incumbent, ours=False) if args.incumbent else {}
    columns = {f"Ours, {variant}": ms for variant, ms in ours.items()}
    columns |= {f"0.3.1, {variant}": ms for variant, ms in theirs.items()}
    header = ["Milliseconds", *columns, *(["Speed-up"] if theirs else [])]
    print(f"| {' | '.join(header)} |\n|---|{'--:|' * (len(header) - 1)}")
    slower = []
    for task in ours["sequential"]:
        cells = [f"{ms[task]:.1f}" for ms in columns.values()]
        if theirs:
            # Our slower variant against their faster one.
            ratio = min(ms[task] for ms in theirs.values()) / max(ms[task] for ms in ours.values())
            cells.append(f"{ratio:.1f}x")
            if ratio < 1:
                slower.append(task)
        print(f"| {task} | {' | '.join(cells)} |")
    if slower:
        sys.exit(f"Slower than the incumbent at: {'; '.join(slower)}")


if __name__ == "__main__":  # in the process that `run` starts
    print(json.dumps(measure()))

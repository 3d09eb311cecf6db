"""Code to run in a new process, after it has loaded a model as `lm`."""

INTERRUPTED = """
import random, signal, sys, warnings
warnings.filterwarnings("ignore", ".*was never awaited")  # it may come before a call's first line
sys.unraisablehook = lambda _: None  # an interrupt may land in a finalizer
signal.signal(signal.SIGALRM, signal.default_int_handler)
rng = random.Random(0)
for n in range(1000):
    try:
        signal.setitimer(signal.ITIMER_REAL, rng.uniform(1e-6, 10 ** rng.uniform(-4.5, -2)))
        for m in range(20):
            lm.next_token_logprobs_sync([n % 500, n // 500, m])
        signal.setitimer(signal.ITIMER_REAL, 0)
    except KeyboardInterrupt:
        pass
lm.next_token_logprobs_sync([1, 2, 3, 4])
from tests.support.internals import queue_of, engine_of
engine_of(lm).call(queue_of(lm).audit)
engine_of(lm).audit()
print("whole")
"""

TERMINATED = """
import itertools, random, signal
from genlm.backend.llm import ModelClosedError
signal.signal(signal.SIGALRM, lambda *_: lm.cleanup())
try:
    signal.setitimer(signal.ITIMER_REAL, random.uniform(1e-5, 0.003))
    for n in itertools.count():
        lm.next_token_logprobs_sync([n % 500, n // 500 % 500])
except ModelClosedError:
    print("closed")
"""

"""Where a step's time goes on vLLM, on a CPU, where the engine core is the worker."""

import asyncio
import functools
import time
from collections import Counter
from dataclasses import replace

from genlm.backend import load_model_by_name
from genlm.backend.llm._reduce.reduce import Reduction
from genlm.backend.llm._schedule.queue import CallQueue
from genlm.backend.llm.vllm._worker.capture import GlobalLogprobsCapture

from ..models import WEIGHTLESS, Plain, located, options
from ..populations import STOPWATCH, Population
from ..workloads import WORKLOADS

# The cases of the `host` command. They are long enough that the first step counts for little.
PROFILED = WORKLOADS | {
    f"192-{call}": Population(call, 192, 6000, vocabulary=0, steps=128)
    for call in ("draws", "rows")
}

SECONDS = Counter()  # of this process, by label, less what is timed inside
_inside = [0.0]


def time_calls(owner, name, label, clock=time.perf_counter):
    function = getattr(owner, name)

    @functools.wraps(function)
    def timed(*args, **kwargs):
        start, before = clock(), _inside[0]
        try:
            return function(*args, **kwargs)
        finally:
            own = clock() - start - (_inside[0] - before)
            SECONDS[label] += own
            _inside[0] += own

    setattr(owner, name, timed)


class Timers:
    """A worker extension."""

    def start_timers(self):
        from genlm.backend.llm.vllm._core.scheduler import _JobScheduler

        runner, model = self.model_runner, self.model_runner.get_model()
        for name in ("add_request", "schedule", "update_from_output"):
            time_calls(_JobScheduler, name, "Engine | Our scheduler")
        for name in ("forward", "compute_logits"):
            time_calls(model, name, "Engine | Forward pass and logits")
        for name in ("execute_model", "sample_tokens"):
            time_calls(self, name, "Engine | vLLM's runner and sampler")
        time_calls(
            runner, "_update_states", "Engine | The runner taking in requests, and KV copies"
        )
        for owner, name in (GlobalLogprobsCapture, "publish"), (Reduction, "answers"):
            time_calls(owner, name, "Engine | Log-softmax and reductions")

    def read_timers(self):
        return dict(SECONDS)


def add_arguments(parser):
    parser.add_argument("--model", default=WEIGHTLESS)
    parser.add_argument("--workloads", nargs="+", default=["smc"], choices=list(PROFILED))
    parser.add_argument("--repeats", type=int, default=30)


def main(args):
    opts = options("vllm", "float32", worker_extension_cls=f"{__name__}.Timers")
    with located(args.model) as path, load_model_by_name(path, "vllm", opts) as lm:
        vocabulary, engine, loop = Plain(path).vocabulary, lm._engine, asyncio.new_event_loop()
        engine.on_workers("start_timers")
        for name in ("admit", "poll", "receive"):
            label = "Caller | Batching queries, and copying each answer to its caller"
            # By the thread's clock, since a caller that wakes may run before `receive` returns.
            time_calls(CallQueue, name, label, time.thread_time)
        for name in args.workloads:
            runs = [
                replace(PROFILED[name], vocabulary=vocabulary, seed=n)
                for n in range(args.repeats + 1)
            ]
            for index, (workload, traffic) in enumerate([(run, run.prepare()) for run in runs]):
                if index == 1:  # the first has warmed up
                    before = SECONDS + Counter(*engine.on_workers("read_timers"))
                    steps, start = lm.stats.forward_steps, STOPWATCH.read()
                    own = time.thread_time() - STOPWATCH.left_out
                loop.run_until_complete(workload.run(lm, *traffic))
            total, steps = STOPWATCH.read() - start, lm.stats.forward_steps - steps
            parts = Counter(*engine.on_workers("read_timers")) + SECONDS - before
            parts["Caller | The sampler's tasks, and validation"] = (
                time.thread_time() - STOPWATCH.left_out - own
            )
            parts["Both | The rest: sockets, and threads waking"] = total - parts.total()
            print("| Process | Work | ms |\n|---|---|--:|")
            for label, seconds in [*parts.items(), (f"| A step of {name}", total)]:
                print(f"| {label} | {1000 * seconds / steps:.1f} |")

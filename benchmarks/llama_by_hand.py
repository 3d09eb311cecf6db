"""llama.cpp driven directly, for traffic that is known in advance: the peer on a CPU.

One `llama_decode` serves a step. Forks share KV, a duplicate is computed once, and a context's
cells are freed as soon as it has no child.
"""

import logging
import os

import llama_cpp
import numpy as np
import torch

from .workloads import whole


class ByHand:
    def __init__(self, path, threads, exact):
        """`exact` keeps KV in float32, without which rows are not within 1e-3 nats."""
        logging.getLogger("llama-cpp-python").setLevel(logging.CRITICAL + 1)
        llama_cpp.llama_backend_init()
        defaults = llama_cpp.llama_model_default_params()
        model = llama_cpp.llama_model_load_from_file(os.fsencode(path), defaults)
        params = llama_cpp.llama_context_default_params()
        params.n_ctx, params.n_seq_max, params.kv_unified = 2048, 64, True
        params.n_threads = params.n_threads_batch = threads
        if exact:
            params.type_k = params.type_v = llama_cpp.GGML_TYPE_F32
            params.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        self.context = llama_cpp.llama_init_from_model(model, params)
        self.memory = llama_cpp.llama_get_memory(self.context)
        self.batch = llama_cpp.llama_batch_init(2048, 0, 1)
        self.width = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))

    def decode(self, entries):
        """The rows of those (token, position, sequence, wanted) that are wanted."""
        batch = self.batch
        batch.n_tokens = len(entries)
        for i, (token, position, sequence, wanted) in enumerate(entries):
            batch.token[i], batch.pos[i], batch.logits[i] = token, position, wanted
            batch.n_seq_id[i], batch.seq_id[i][0] = 1, sequence
        if llama_cpp.llama_decode(self.context, batch):
            raise RuntimeError("llama_decode failed")
        shape = sum(entry[3] for entry in entries), self.width
        logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits(self.context), shape)
        return torch.from_numpy(logits).log_softmax(-1)

    def ask(self, workload, prompt, moves):
        llama_cpp.llama_memory_clear(self.memory, False)
        steps = distinct_tails(workload.size, moves)

        def run():
            last = len(prompt) - 1
            rows = self.decode([(token, at, 0, at == last) for at, token in enumerate(prompt)])
            held, free = {(): 0}, list(range(63, 0, -1))
            for position, tails in enumerate(steps, len(prompt)):
                parents = {tail[:-1] for tail in tails}
                for dead in held.keys() - parents:
                    llama_cpp.llama_memory_seq_rm(self.memory, held[dead], -1, -1)
                    free.append(held[dead])
                children = {}
                for tail in tails:
                    sequence = parent = held[tail[:-1]]
                    if tail[:-1] in parents:
                        parents.remove(tail[:-1])
                    else:
                        sequence = free.pop()
                        llama_cpp.llama_memory_seq_cp(self.memory, parent, sequence, -1, -1)
                    children[tail] = sequence
                held = children
                rows = self.decode([(tail[-1], position, s, True) for tail, s in held.items()])
            return [whole([*prompt, *steps[-1][i]], rows[i]) for i in (0, -1)]

        return run


def distinct_tails(size, moves):
    """For each step of an `Smc` after the first, what its distinct contexts add to the prompt."""
    tails, steps = [()] * size, []
    for tokens, survivors in moves:
        tails = [(*tail, token) for tail, token in zip(tails, tokens, strict=True)]
        tails = [tails[i] for i in survivors or range(size)]
        steps.append(list(dict.fromkeys(tails)))
    return steps

"""What the hosts of one engine are, as its options say, and what they must agree on."""

from __future__ import annotations

import hashlib
import importlib.metadata
import json
import socket
import sys
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from ..._calls.validation import check_int

if TYPE_CHECKING:
    from vllm.config import VllmConfig

Facts = dict[str, str]

_MASTER_PORT = 29501  # vLLM's default
# Options that may differ between hosts, or that are compared once vLLM has resolved them.
_OWN_OPTIONS = {
    *("node_rank", "data_parallel_start_rank", "dtype", "tokenizer", "download_dir", "hf_token"),
    *("device_ids", "gpu_memory_utilization", "kv_cache_memory_bytes"),
}
_SAMPLES, _SAMPLE_BYTES = 64, 1024  # from each file of weights


class Cluster(NamedTuple):
    """Several hosts. The others find the first at this address and port."""

    hosts: int
    address: str
    port: int

    @staticmethod
    def of(opts: Mapping[str, Any]) -> Cluster | None:
        """None if the options need no host to `join`: there is only one, or Ray starts them."""
        if "ray" in (opts.get("distributed_executor_backend"), opts.get("data_parallel_backend")):
            return None
        hosts = check_int(opts.get("nnodes", 1), "nnodes", 1)
        size, local = opts.get("data_parallel_size", 1), opts.get("data_parallel_size_local")
        if hosts == 1 and local is not None and size > 1:
            if check_int(local, "data_parallel_size_local", 1, size) and size % local:
                raise ValueError("data_parallel_size_local must divide data_parallel_size")
            hosts = size // local
        if hosts == 1:
            return None
        address = opts.get("master_addr") or opts.get("data_parallel_address") or "127.0.0.1"
        return Cluster(hosts, address, opts.get("master_port", _MASTER_PORT) + 1)

    def options_of(self, rank: int, opts: Mapping[str, Any]) -> dict[str, Any]:
        """The options of a further host, from the first one's."""
        check_int(rank, "the rank of a further host", 1, self.hosts - 1)
        if opts.get("nnodes", 1) > 1:
            return {**opts, "node_rank": rank}
        return {**opts, "data_parallel_start_rank": rank * opts["data_parallel_size_local"]}

    def environment(self) -> dict[str, str]:
        """Have vLLM and Gloo use the address by which this host reaches the first."""
        import psutil

        family, *_, target = socket.getaddrinfo(self.address, self.port, type=socket.SOCK_DGRAM)[0]
        with socket.socket(family, socket.SOCK_DGRAM) as probe:
            probe.connect(target)  # this sends nothing
            own = probe.getsockname()[0]
        cards = [n for n, each in psutil.net_if_addrs().items() if own in (a.address for a in each)]
        return {"VLLM_HOST_IP": own} | ({"GLOO_SOCKET_IFNAME": cards[0]} if cards else {})


def facts_of(config: VllmConfig, opts: Mapping[str, Any]) -> Facts:
    """What must be the same on all hosts, by name. vLLM itself would compare none of it."""
    model = config.model_config
    settings = model.hf_config.to_dict()
    facts = {
        "the version of genlm-backend": sys.modules["genlm.backend"].__version__,
        "the version of vLLM": _vllm_version(),
        "the dtype": str(model.dtype),
        "the model runner": str(model.logits_processors[0]).rpartition("_")[2],
        "the model's weights": _fingerprint(Path(model.model))
        or f"{model.model} at {getattr(model.hf_config, '_commit_hash', None)}",
    }
    for kind, values in ("the model's setting", settings), ("the option", opts):
        for name in values.keys() - _OWN_OPTIONS - {"transformers_version"}:
            facts[f"{kind} {name}"] = json.dumps(_public(values[name]), sort_keys=True, default=str)
    facts.pop("the model's setting _name_or_path", None)
    return facts


def disagreement(first: Facts, other: Facts) -> str | None:
    for name in first | other:
        if first.get(name) != other.get(name):
            ours, theirs = (facts.get(name, "not set")[:200] for facts in (first, other))
            return f"{name}: {theirs}, against {ours} on the first host"
    return None


def _vllm_version() -> str:
    (name, *_) = importlib.metadata.packages_distributions()["vllm"]
    return importlib.metadata.version(name)


def _public(value: object) -> object:
    """A setting without the paths that transformers notes in nested configs."""
    if not isinstance(value, dict):
        return value
    return {str(key): _public(each) for key, each in value.items() if key != "_name_or_path"}


def _fingerprint(folder: Path) -> str | None:
    """A hash of samples from a folder's weights. To read them all would take minutes."""
    files = sorted(folder.glob("*.safetensors")) or sorted(folder.glob("pytorch_model*.bin"))
    digest = hashlib.sha256()
    for file in files:
        size = file.stat().st_size
        with file.open("rb") as content:
            for index in range(_SAMPLES):
                content.seek(size * index // _SAMPLES)
                digest.update(content.read(_SAMPLE_BYTES))
    return f"hash {digest.hexdigest()[:12]}" if files else None

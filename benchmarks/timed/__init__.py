"""A simulated accelerator under vLLM's CPU build, to show how much host work an engine hides."""

import os
from pathlib import Path

MILLISECONDS = "GENLM_TIMED_MS"  # the environment variable with the length of a step


def platform():
    """The entry point of the vLLM plugin."""
    return f"{__name__}.vllm_platform.TimedPlatform"


def environment(folder, milliseconds):
    """Variables that give new processes the device. The plugin is declared in `folder`."""
    info = Path(folder, "timed_device-1.dist-info")
    info.mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: timed-device\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        f"[vllm.platform_plugins]\ntimed = {__name__}:platform\n"
    )
    paths = str(folder), str(Path(__file__).parents[2]), os.environ.get("PYTHONPATH")
    return {
        MILLISECONDS: str(milliseconds),
        "PYTHONPATH": os.pathsep.join(filter(None, paths)),
        "OMP_NUM_THREADS": "1",
        "VLLM_CPU_NUM_OF_RESERVED_CPU": "0",
        "VLLM_ENABLE_V1_MULTIPROCESSING": "0",  # the worker is in the engine core, as on one GPU
    }

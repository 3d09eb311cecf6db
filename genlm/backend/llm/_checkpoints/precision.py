"""The dtype that a half-precision checkpoint gets on a CPU, when the user names none."""

import warnings

MAX_FLOAT32_PARAMETERS = 2_200_000_000


def use_float32_on_cpu(parameters: int, checkpoint_dtype: object) -> bool:
    """Whether the model is small enough for float32. If it is not, warn."""
    if parameters <= MAX_FLOAT32_PARAMETERS:
        return True
    warnings.warn(
        f"this model of about {parameters / 1e9:.1f} billion parameters runs in its checkpoint's "
        f"{checkpoint_dtype}, which rounds its rows; for float32, at twice the memory, load it "
        "with the option dtype='float32'",
        stacklevel=3,
    )
    return False

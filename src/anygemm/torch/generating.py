"""`generate`."""

from __future__ import annotations

from typing import Any

from anygemm.errors import InvalidProblem
from anygemm.torch.pretrained import with_transformers


def generate(model: Any, inputs: Any = None, *, compile: bool = False, **as_transformers: Any) -> Any:
    """`model.generate(inputs, ...)`, with each step after the prompt replayed as a CUDA graph.

    The model need not be quantized. What cannot be captured, such as beam search, goes to `model.generate`.

    Args:
        model: A model of transformers, or peft's wrapper of one.
        inputs: As for `model.generate`, which gets the other keyword arguments too.
        compile: Whether `torch.compile` compiles the step before it is captured. A short prompt then has a graph too.
    """
    if not callable(getattr(model, "generate", None)) or not hasattr(model, "generation_config"):
        raise InvalidProblem(f"model is a {type(model).__name__}; use a model of transformers that has generate")
    if not isinstance(compile, bool):
        raise InvalidProblem(f"compile is {compile!r}; use True or False")
    arguments = as_transformers if inputs is None else {"inputs": inputs, **as_transformers}
    return with_transformers("decoding").generate(model, compile, arguments)

"""One step of a decoder over a static cache, as a CUDA graph. It holds its tensors, and nothing of the model."""

from __future__ import annotations

import contextlib
import functools
import inspect
import warnings
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from torch.utils._pytree import tree_map_only
from transformers.cache_utils import Cache, StaticCache, StaticLayer, StaticSlidingWindowLayer

from anygemm.torch.hub.stand_ins import NumbersOnDevice, sharing_keys

STEP_TENSORS = ("input_ids", "attention_mask", "position_ids")
_MOST_COMPILED = 256
_COMPILER_OPTIONS = {"combo_kernels": True}  # Rotating the queries and storing keys and values take one launch.
_TOLERANCE = 0.1  # Rounding adds up over the layers, but a wrong position or mask changes the logits altogether.
_IDLE_STREAMS: defaultdict[int, list[Any]] = defaultdict(list)  # By device.


def can_run(model: Any) -> bool:
    """Whether a replay would do all that a call does: on one GPU, with no hook, and with keys and values alone."""
    modules = list(model.modules())
    tensors = (each for module in modules for each in (*module._parameters.values(), *module._buffers.values()))
    devices = {each.device for each in tensors if each is not None}
    hooks = [*_global_forward_hooks.values(), *_global_forward_pre_hooks.values()]
    hooks += (
        each for module in modules for each in (*module._forward_hooks.values(), *module._forward_pre_hooks.values())
    )
    # Those of transformers only collect outputs, of which none are wanted.
    has_hooks = any(not str(getattr(each, "__module__", "")).startswith("transformers.") for each in hooks)
    if len(devices) != 1 or not has_graphs(*devices) or has_hooks or model.config.is_encoder_decoder:
        return False
    # transformers sets that flag on the models that it has made fit for a static cache.
    return bool(model._can_compile_fullgraph and model._supports_default_dynamic_cache() and _layer_count(model))


def has_graphs(device: Any) -> bool:
    """Whether `capture` works there."""
    return bool(device.type == "cuda")


def cache_argument(model: Any) -> str:
    """transformers has renamed it."""
    return "past_key_values" if "past_key_values" in inspect.signature(model.forward).parameters else "cache"


def is_constant(value: Any) -> bool:
    """Whether a graph can take an argument for granted."""
    return isinstance(value, bool | int | float | str | None)


def constants_in(given: Mapping[str, Any]) -> dict[str, Any]:
    """The arguments that are the same at every step."""
    return {name: each for name, each in given.items() if is_constant(each) and name not in STEP_TENSORS}


def is_close(logits: Any, expected: Any) -> bool:
    """Whether rounding explains the difference. Logits that the model itself masks or loses are left out."""
    logits, expected = (each.float().where(expected.isfinite(), 0) for each in (logits, expected))
    return bool((logits - expected).norm() <= _TOLERANCE * expected.norm())


def _layer_count(model: Any) -> int:
    """0 unless each layer of the cache has just keys and values."""
    try:
        layers = StaticCache(config=model.config, max_cache_len=1).layers
    except (AttributeError, KeyError, TypeError, ValueError):
        return 0
    return len(layers) * all(type(each) in (StaticLayer, StaticSlidingWindowLayer) for each in layers)


class _StepLayer(StaticLayer):
    """A layer's keys and values during a step. All layers share one position, which saves each three launches."""

    def __init__(self, layer: Any, before: Any, places: Any, after: Any) -> None:
        self.__dict__.update(vars(layer))
        self.cumulative_length, self._places, self._after = before, places, after

    def update(self, key_states: Any, value_states: Any, *_: Any, **__: Any) -> tuple[Any, Any]:
        places, self.cumulative_length = self._places, self._after
        return self.keys.index_copy_(2, places, key_states), self.values.index_copy_(2, places, value_states)


class DecoderStep:
    """A cache of some length, and once it is captured, the graph that adds `tokens` to it and leaves `logits`."""

    def __init__(self, model: Any, rows: int, length: int, width: int = 1) -> None:
        # A sliding window is a mask over the whole cache. transformers' own layer for it counts on the host.
        self.cache = Cache(layers=[StaticLayer(max_cache_len=length) for _ in range(_layer_count(model))])
        self.length, self.width = length, width
        self.tokens = torch.zeros(rows, width, dtype=torch.long, device=model.device)
        self.filled = torch.zeros((), dtype=torch.long, device=model.device)
        self.mask = torch.ones(rows, length, dtype=torch.long, device=model.device)
        self.positions: Any = None
        self.logits: Any = None
        self.replay: Callable[[], Any] | None = None
        self.prompt: Any = None  # A `PromptStep` over the same cache.

    @property
    def states(self) -> list[Any]:
        """The keys and the values of each layer that has met any."""
        return [each for layer in self.cache.layers if layer.is_initialized for each in (layer.keys, layer.values)]

    def empty_cache(self) -> None:
        """Masked values are multiplied by zero, so an earlier call's NaN must not stay."""
        lengths = [layer.cumulative_length for layer in self.cache.layers]
        for tensors in filter(None, (self.states, lengths)):
            torch._foreach_zero_(tensors)

    def start(self, filled: int, mask: Any, positions: Any) -> None:
        """Go on from a cache that holds so many tokens. `positions` are the next one's."""
        self.filled.fill_(filled)
        self.mask.fill_(1)
        if mask is not None:
            self.mask[:, : mask.shape[1]] = mask
        if self.positions is None and positions is not None:
            self.positions = positions.to(self.tokens.device, copy=True)
        elif positions is not None:
            self.positions.copy_(positions)

    def next_logits(self, model: Any, constants: Mapping[str, Any], forward: Any = None) -> Any:
        """Those that follow `tokens`. It leaves the position as it was."""
        is_one, after = self.width == 1, self.filled + self.width
        places = self.filled.view(1) if is_one else self.filled + torch.arange(self.width, device=after.device)
        given = {**constants, "attention_mask": self.mask}
        given[cache_argument(model)] = Cache(
            layers=[_StepLayer(each, self.filled, places, after) for each in self.cache.layers]
        )
        if self.positions is not None:
            given["position_ids"] = self.positions
        with _as_in_decoding(model, is_one):
            with NumbersOnDevice():
                inputs = model.prepare_inputs_for_generation(self.tokens, next_sequence_length=self.width, **given)
            if is_one and model.config._attn_implementation == "sdpa":
                additive = functools.partial(_additive, model.dtype)
                inputs["attention_mask"] = tree_map_only(torch.Tensor, additive, inputs.get("attention_mask"))
            with contextlib.nullcontext() if forward else NumbersOnDevice():  # The compiler keeps its own constants.
                return (forward or model)(**inputs, return_dict=True).logits[:, -1]

    def capture(self, model: Any, constants: Mapping[str, Any], compile: bool) -> None:
        """Raises if the step needs the host."""
        logits = functools.partial(self.next_logits, model, constants, _compiled(model) if compile else None)

        def step() -> None:
            self.logits.copy_(logits())
            for each in (self.filled, self.positions):
                if each is not None:
                    each.add_(1)

        self.logits = logits().clone()  # The first call compiles, which may wait for the GPU.
        self.replay = capture(logits, step, self.tokens.device)


def capture(trial: Callable[[], Any], step: Callable[[], None], device: Any) -> Any:
    """What replays the step. A wait for the GPU raises before it happens, or it would spoil PyTorch's generators."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.device(device):
        own, current = _stream_for(graph), torch.cuda.current_stream()
        own.wait_stream(current)
        try:
            with torch.cuda.stream(own):
                trial()  # Whatever is done once for a stream must not be captured.
                graph.capture_begin(capture_error_mode="thread_local")
                try:
                    with _refusing_to_wait():
                        step()
                finally:
                    graph.capture_end()
        finally:
            current.wait_stream(own)
    return graph.replay


def _stream_for(graph: Any) -> Any:
    """PyTorch keeps cuBLAS's workspace for each stream for good, so a graph's stream goes to another after it."""
    idle = _IDLE_STREAMS[torch.cuda.current_device()]
    try:
        stream = idle.pop()
    except IndexError:
        stream = torch.cuda.Stream()
    weakref.finalize(graph, idle.append, stream)
    return stream


@contextlib.contextmanager
def _as_in_decoding(model: Any, is_one_token: bool) -> Iterator[None]:
    """Some versions of transformers run experts otherwise for one token. Autocast's copies would not last."""
    for_experts = getattr(model, "_optimize_model_for_decode", contextlib.nullcontext)
    autocast = torch.autocast("cuda", enabled=torch.is_autocast_enabled("cuda"), cache_enabled=False)
    with for_experts() if is_one_token else contextlib.nullcontext(), autocast, sharing_keys():
        yield


@contextlib.contextmanager
def _refusing_to_wait() -> Iterator[None]:
    mode = torch._C._cuda_get_sync_debug_mode()
    with warnings.catch_warnings(action="ignore"):  # That the mode is a prototype.
        torch._C._cuda_set_sync_debug_mode(2)
    try:
        yield
    finally:
        torch._C._cuda_set_sync_debug_mode(mode)


def _compiled(model: Any) -> Any:
    """Every model and length counts against one limit on compiling again."""
    return torch._dynamo.config.patch(recompile_limit=_MOST_COMPILED)(
        torch.compile(model.__call__, dynamic=False, options=_COMPILER_OPTIONS)
    )


def _additive(dtype: Any, mask: Any) -> Any:
    """What PyTorch's attention would make of the mask in each layer."""
    if mask.dtype is not torch.bool or mask.ndim != 4:
        return mask
    return torch.zeros_like(mask, dtype=dtype).masked_fill_(~mask, -torch.inf)

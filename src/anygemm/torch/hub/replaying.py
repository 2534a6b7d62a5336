"""The captured steps of each model: which one a call gets, when it moves to a longer one, and when they go."""

from __future__ import annotations

import contextlib
import warnings
import weakref
from collections.abc import Hashable, Iterator
from typing import Any

import torch
from transformers.cache_utils import DynamicCache

from anygemm.errors import InvalidProblem
from anygemm.formats.storage import round_up
from anygemm.torch.fingerprints import fingerprint
from anygemm.torch.hub.prompts import captured_prompt
from anygemm.torch.hub.steps import STEP_TENSORS, DecoderStep, cache_argument, constants_in, is_close, is_constant
from anygemm.torch.pretrained import pretrained_in

_MOST_STEPS = 4
# Attention reads the whole cache, so one starts short, and grows by doubling and then by equal parts.
_LEAST_LENGTH, _LARGEST_GROWTH, _FIRST_TOKENS = 256, 2048, 128


class Uncapturable(Exception):
    """The call must go to transformers' own loop."""


class _Kept:
    """What was captured while a model had one fingerprint. A step that is in use is not in the list."""

    def __init__(self, fingerprint: Any) -> None:
        self.fingerprint = fingerprint
        self.steps: list[tuple[Hashable, DecoderStep]] = []  # The last to be used is last.
        self.refused: set[Hashable] = set()


_KEPT: weakref.WeakKeyDictionary[Any, _Kept] = weakref.WeakKeyDictionary()


@contextlib.contextmanager
def replaying(
    model: Any, tokens: Any, config: Any, end: int | None, arguments: dict[str, Any], compile: bool
) -> Iterator[Replay]:
    """Run the prompt. After any exception, the step is dropped, and the next call captures another."""
    if end is None:
        raise Uncapturable
    mark, storages = fingerprint(model)  # A streamer could move the model, whose memory must outlast the replays.
    if (kept := _KEPT.get(model)) is None or kept.fingerprint != mark:
        kept = _KEPT[model] = _Kept(mark)
    with torch.inference_mode(False), torch.no_grad():  # Later calls may come from outside that mode.
        replay = Replay(model, kept, tokens, config, end, arguments, compile)
    device = model.device
    try:
        yield replay
    finally:
        if device.type == "cuda":  # One step may still be queued, and the next call may come on another stream.
            torch.cuda.current_stream(device).synchronize()
    replay.put_back()
    del storages


def forget(model: Any) -> None:
    """Free what was captured for a model, or for one inside a wrapper."""
    for each in pretrained_in(model):
        _KEPT.pop(each, None)


class Replay:
    """One call's way through the steps. `logits` are those of the next token."""

    def __init__(
        self, model: Any, kept: _Kept, tokens: Any, config: Any, end: int, arguments: dict[str, Any], compile: bool
    ) -> None:
        self._model, self._kept, self._compile, self._name = model, kept, compile, cache_argument(model)
        given = {name: each for name, each in arguments.items() if name != self._name}
        prompt = tokens if given.get("inputs_embeds") is None else given["inputs_embeds"]
        self._filled, self._unseen = prompt.shape[1], prompt.shape[1] - tokens.shape[1]
        self._end = end + self._unseen - 1
        # A mask may or may not be given, and positions may be one row for all.
        ranks = {name: _kind_of(each) for name, each in given.items() if name != "attention_mask"}
        self._key = len(tokens), compile, tuple(sorted(ranks.items()))
        if self._key in kept.refused:
            raise Uncapturable
        # Compiling again would take far longer than reading a longer cache does.
        wanted = self._end if compile else min(self._end, self._filled + _FIRST_TOKENS)
        step = self._step = self._take(max(wanted, self._filled + 1), config.max_cache_len)
        given[self._name] = step.cache
        if compile and step.replay is None:  # Padding changes the rounding, so only where the compiler does too.
            step.prompt = captured_prompt(model, step, tokens, config, given)
        step.empty_cache()

        is_short = step.prompt is not None and self._filled <= step.prompt.width
        outputs = step.prompt.run(tokens, given) if is_short else model._prefill(tokens, config, given)
        self.logits = outputs.logits[:, -1]
        given = model._update_model_kwargs_for_generation(outputs, given)
        positions = given.get("position_ids")
        positions = None if positions is None else positions[..., -1:].expand(*positions.shape[:-2], len(tokens), 1)
        step.start(self._filled, given.get("attention_mask"), positions)
        self._constants = constants_in(given)
        if step.replay is None:
            self._capture_and_check(tokens, given)

    def advance(self, chosen: Any) -> None:
        """Queue the step that takes these tokens."""
        if self._filled == self._step.length:
            with torch.inference_mode(False), torch.no_grad():
                self._grow()
        step = self._step
        assert step.replay
        step.tokens.copy_(chosen)
        step.replay()
        self.logits, self._filled = step.logits, self._filled + 1

    def copy_of_cache(self, sequences: Any) -> dict[str, Any]:
        """A cache of the caller's own, with all tokens but the last, under its name in a result."""
        cache, length = DynamicCache(config=self._model.config), sequences.shape[1] + self._unseen - 1
        for index, layer in enumerate(self._step.cache.layers):
            if layer.is_initialized:
                cache.update(layer.keys[:, :, :length].clone(), layer.values[:, :, :length].clone(), index)
        return {self._name: cache}

    def put_back(self) -> None:
        """Keep the step for later calls."""
        self._kept.steps.append((self._key, self._step))
        del self._kept.steps[:-_MOST_STEPS]

    def _take(self, length: int, least: int | None = None) -> DecoderStep:
        """The shortest step that is long enough. Only one thread can remove it from the list."""
        length = max(length, least or 0)
        fitting = [each for each in self._kept.steps if each[0] == self._key and each[1].length >= length]
        for each in sorted(fitting, key=lambda each: each[1].length):
            with contextlib.suppress(ValueError):
                self._kept.steps.remove(each)
                return each[1]
        del self._kept.steps[: 1 - _MOST_STEPS]
        rounded = min(max(1 << (length - 1).bit_length(), _LEAST_LENGTH), round_up(length, _LARGEST_GROWTH))
        return DecoderStep(self._model, self._key[0], length if length == least else rounded)

    def _grow(self) -> None:
        old, new = self._step, self._take(self._filled + 1)
        new.empty_cache()
        for source, layer in zip(old.cache.layers, new.cache.layers, strict=True):
            if source.is_initialized:
                layer.update(source.keys, source.values)
        new.start(self._filled, old.mask, old.positions)
        if new.replay is None:
            if fingerprint(self._model)[0] != self._kept.fingerprint:
                raise InvalidProblem("the model was moved or changed while it generated; do that between calls")
            new.capture(self._model, self._constants, self._compile)
        if old.length < _LARGEST_GROWTH:  # A long cache is worth more than the time to capture it again.
            self.put_back()
        self._step = new

    def _capture_and_check(self, tokens: Any, given: dict[str, Any]) -> None:
        """The graph must give what the model does when transformers prepares the step."""
        model, step, first = self._model, self._step, self.logits.argmax(-1, keepdim=True)
        try:
            inputs = model.prepare_inputs_for_generation(
                torch.cat([tokens, first.to(tokens.device)], -1), next_sequence_length=1, **given
            )
            if others := [
                name
                for name, each in inputs.items()
                if not is_constant(each) and name not in (*STEP_TENSORS, self._name)
            ]:
                raise Uncapturable(f"each step takes {', '.join(others)}")
            expected = model(**inputs, return_dict=True).logits[:, -1]
            step.tokens.copy_(first)
            if not is_close(step.next_logits(model, self._constants), expected):
                raise Uncapturable("the model computes other logits from inputs of fixed length")
            step.capture(model, self._constants, self._compile)
            if self._compile and not is_close(step.logits, expected):
                raise Uncapturable("the compiled model computes other logits")
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            self._kept.refused.add(self._key)
            reason = str(error).strip().partition("\n")[0]
            warnings.warn(f"the step cannot be captured, so model.generate runs it ({reason})", stacklevel=1)
            raise Uncapturable from None


def _kind_of(value: Any) -> Any:
    return value if is_constant(value) else (type(value), getattr(value, "ndim", None))

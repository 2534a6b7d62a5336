"""The decoding loop that `ag.torch.generate` hands to transformers."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import torch
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation.configuration_utils import GenerationConfig, GenerationMode
from transformers.generation.utils import GenerateDecoderOnlyOutput

from anygemm.torch.hub import steps
from anygemm.torch.hub.replaying import Uncapturable, forget, replaying

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_CACHES = (None, "dynamic", "static", "hybrid")  # transformers takes the last for None.
_OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus", "cache", "past_key_values")
_OTHER_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "prefill_chunk_size")


def generate(model: Any, compile: bool, arguments: dict[str, Any]) -> Any:
    """`model.generate(**arguments)`, through our loop if that does the same."""
    # Given none, transformers would make its slow check of the model's config twice.
    config, _ = model._prepare_generation_config(arguments.get("generation_config") or GenerationConfig())
    config.update(**arguments)
    has_other_loop = any(arguments.get(name) not in (None, False) for name in _OTHER_LOOPS)
    is_usual = config.get_generation_mode() in _MODES and not any(getattr(config, name) for name in _OTHER_SETTINGS)
    has_usual_cache = config.use_cache and config.cache_implementation in _CACHES
    if not steps.can_run(model):
        forget(model)
        return model.generate(**arguments)
    if has_other_loop or not (is_usual and has_usual_cache):
        return model.generate(**arguments)

    # transformers gives a loop like ours neither the streamer nor the tokenizer.
    if config.stop_strings is not None and (tokenizer := arguments.get("tokenizer")) is not None:
        criteria = [StopStringCriteria(tokenizer, config.stop_strings), *(arguments.get("stopping_criteria") or ())]
        arguments = arguments | {"stop_strings": None, "stopping_criteria": StoppingCriteriaList(criteria)}
    return model.generate(**arguments, custom_generate=functools.partial(_decode, compile, arguments.get("streamer")))


def _decode(
    compile: bool,
    streamer: Any,
    model: Any,
    input_ids: Any,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    **model_kwargs: Any,
) -> Any:
    config, criteria = generation_config, stopping_criteria
    try:
        with replaying(model, input_ids, config, criteria.max_length, model_kwargs, compile) as replay:
            outputs = _tokens(replay, input_ids, logits_processor, criteria, config, streamer)
            if config.return_dict_in_generate:
                return GenerateDecoderOnlyOutput(**outputs, **replay.copy_of_cache(outputs["sequences"]))
            return outputs["sequences"]
    except Uncapturable:  # No token has been chosen yet.
        pass
    return model._sample(input_ids, logits_processor, criteria, config, streamer=streamer, **model_kwargs)


def _tokens(replay: Any, tokens: Any, processors: Any, criteria: Any, config: Any, streamer: Any) -> dict[str, Any]:
    """The next step is queued before the host looks at this one's tokens, so the GPU never waits for the host."""
    keeps = config.return_dict_in_generate
    kept: dict[str, Any] = {
        name: () if keeps and getattr(config, f"output_{name}") else None for name in ("scores", "logits")
    }
    pads = any(hasattr(each, "eos_token_id") for each in criteria)
    is_done = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device)
    while True:
        logits = replay.logits.to(tokens.device, torch.float32, copy=True)
        scores = processors(tokens, logits)
        for name, value in (("scores", scores), ("logits", logits)):
            kept[name] = None if kept[name] is None else (*kept[name], value)
        chosen = torch.multinomial(scores.softmax(-1), 1) if config.do_sample else scores.argmax(-1, keepdim=True)
        if pads and len(tokens) > 1:
            chosen = torch.where(is_done[:, None], config._pad_token_tensor, chosen)
        tokens = torch.cat([tokens, chosen], -1)
        mark = _mark(tokens.device)
        if tokens.shape[1] < criteria.max_length:
            replay.advance(chosen)
        with _beside(mark, tokens.device):
            is_done = is_done | criteria(tokens, kept["scores"])
            on_host, done_on_host = (each.to("cpu", non_blocking=True) for each in (chosen, is_done))
        if streamer is not None:
            streamer.put(on_host[:, 0].clone())
        if done_on_host.all():
            break
    if streamer is not None:
        streamer.end()
    return {"sequences": tokens, **kept}


def _mark(device: Any) -> Any:
    """The end of what is queued now."""
    return torch.cuda.current_stream(device).record_event() if device.type == "cuda" else None


@contextlib.contextmanager
def _beside(mark: Any, device: Any) -> Iterator[None]:
    """What is queued here follows the mark, and neither waits for later work nor delays it."""
    if mark is None:
        yield
        return
    with torch.cuda.stream(stream := _second_stream(device)):
        stream.wait_event(mark)
        try:
            yield
        finally:
            stream.record_event().synchronize()  # Any stream may then use what was made here, or reuse what was read.


@functools.cache
def _second_stream(device: Any) -> Any:
    """PyTorch lends each stream many times over, but one of high priority is never also one of our captures'."""
    return torch.cuda.Stream(device, priority=-1)

"""The decoding loop that `ag.torch.generate` hands to transformers."""

from __future__ import annotations

import functools
from typing import Any

import torch
from transformers import StoppingCriteriaList, StopStringCriteria
from transformers.generation.configuration_utils import GenerationMode
from transformers.generation.utils import GenerateDecoderOnlyOutput

from anygemm.torch.hub import steps
from anygemm.torch.hub.replaying import Uncapturable, forget, replaying

_MODES = (GenerationMode.GREEDY_SEARCH, GenerationMode.SAMPLE)
_OTHER_LOOPS = ("assistant_model", "custom_generate", "synced_gpus", "cache", "past_key_values")
_OTHER_SETTINGS = ("output_attentions", "output_hidden_states", "token_healing", "prefill_chunk_size")


def generate(model: Any, compile: bool, arguments: dict[str, Any]) -> Any:
    """`model.generate(**arguments)`, through our loop if that does the same."""
    settings = {name: value for name, value in arguments.items() if name != "generation_config"}
    config, _ = model._prepare_generation_config(arguments.get("generation_config"), **settings)
    has_other_loop = any(arguments.get(name) not in (None, False) for name in _OTHER_LOOPS)
    is_usual = config.get_generation_mode() in _MODES and not any(getattr(config, name) for name in _OTHER_SETTINGS)
    has_usual_cache = config.use_cache and config.cache_implementation in (None, "dynamic", "static")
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
    is_done, watcher = torch.zeros(len(tokens), dtype=torch.bool, device=tokens.device), _Watcher(tokens)
    while True:
        logits = replay.logits.to(tokens.device, torch.float32, copy=True)
        scores = processors(tokens, logits)
        for name, value in (("scores", scores), ("logits", logits)):
            kept[name] = None if kept[name] is None else (*kept[name], value)
        chosen = torch.multinomial(scores.softmax(-1), 1) if config.do_sample else scores.argmax(-1, keepdim=True)
        if pads and len(tokens) > 1:
            chosen = torch.where(is_done[:, None], config._pad_token_tensor, chosen)
        tokens = torch.cat([tokens, chosen], -1)
        is_done = is_done | criteria(tokens, kept["scores"])
        watcher.send(chosen, is_done)
        if tokens.shape[1] < criteria.max_length:
            replay.advance(chosen)
        on_host, all_done = watcher.receive()
        if streamer is not None:
            streamer.put(on_host)
        if all_done:
            break
    if streamer is not None:
        streamer.end()
    return {"sequences": tokens, **kept}


class _Watcher:
    """Brings a step's tokens to the host, without waiting for what is queued behind them."""

    def __init__(self, tokens: Any) -> None:
        self._device, self._event = tokens.device, torch.cuda.Event() if tokens.is_cuda else None
        self._tokens = torch.empty(len(tokens), dtype=torch.long, device="cpu", pin_memory=tokens.is_cuda)
        self._is_done = torch.empty(len(tokens), dtype=torch.bool, device="cpu", pin_memory=tokens.is_cuda)

    def send(self, chosen: Any, is_done: Any) -> None:
        self._tokens.copy_(chosen[:, 0], non_blocking=True)
        self._is_done.copy_(is_done, non_blocking=True)
        if self._event:
            self._event.record(torch.cuda.current_stream(self._device))

    def receive(self) -> tuple[Any, bool]:
        if self._event:
            self._event.synchronize()
        return self._tokens.clone(), bool(self._is_done.all())

"""`anygemm quantize` where the model itself is needed: to calibrate it, to export it, or to use a GPU."""

from pathlib import Path
from typing import Any

from anygemm.checkpoints.folder import read_json
from anygemm.errors import InvalidProblem, Unsupported
from anygemm.files.container import reading
from anygemm.forks import import_module

_WINDOW = 2048  # Tokens in a batch.


def write_model(
    source: Path, folder: Path, options: dict[str, Any], text: Path | None, tokens: int, export: bool, device: str
) -> None:
    """Load the model through `Config`, and save or export it."""
    try:
        models = import_module("anygemm.torch")
    except ImportError as error:
        raise Unsupported(f"these flags need PyTorch; pip install 'anygemm[models]' ({error})") from error
    config = models.Config(**options, calibration=None if text is None else _batches(source, text, tokens))
    model = models.from_pretrained(source, device=device, quantization_config=config)
    if export:
        models.export(model, folder)
    else:
        model.save_pretrained(folder)


def _batches(source: Path, path: Path, count: int) -> list[dict[str, Any]]:
    """Windows from all over the text."""
    with reading(path):
        try:
            text = path.read_text(encoding="utf-8-sig")
        except UnicodeDecodeError as error:
            raise InvalidProblem(f"it is not UTF-8 text ({error})") from error
    if not text.strip():
        raise InvalidProblem(f"{path} holds no text to calibrate on")
    transformers, settings = import_module("transformers"), source / "config.json"
    kind = import_module("anygemm.torch.hub.models").model_class(read_json(settings), settings)
    if kind.main_input_name != "input_ids":
        raise InvalidProblem(f"a {kind.__name__} takes no text; calibrate it in Python, with ag.torch.Config")
    try:
        tokenizer, config = (
            each.from_pretrained(source) for each in (transformers.AutoTokenizer, transformers.AutoConfig)
        )
    except (OSError, ValueError, TypeError) as error:
        raise InvalidProblem(f"--calibration needs the tokenizer of {source}, which did not load ({error})") from error
    positions = getattr(config.get_text_config(), "max_position_embeddings", None) or _WINDOW
    window = min(_WINDOW, positions, tokenizer.model_max_length, count)
    wanted = -(-count // window)
    # Only the pieces that are used are tokenized, so the text may be huge. Few tokens have over 8 characters.
    starts = range(0, len(text), len(text) // wanted) if len(text) > 8 * window * wanted else [0]
    pieces = [text[start : start + 8 * window] for start in starts[:wanted]] if len(starts) > 1 else [text[: 8 * count]]
    options = {"max_length": window, "truncation": True, "return_overflowing_tokens": len(pieces) == 1}
    rows = tokenizer(pieces, **options)["input_ids"][:wanted]
    if len(set().union(*rows) - set(tokenizer.all_special_ids)) == 0:
        raise InvalidProblem(f"the tokenizer of {source} finds no tokens in {path}; are its files there?")
    names = ("input_ids", "decoder_input_ids") if config.is_encoder_decoder else ("input_ids",)
    return [dict.fromkeys(names, import_module("torch").tensor([row])) for row in rows]

"""The keys of a checkpoint's settings that no reader asks for, some of which change what the codes mean."""

from __future__ import annotations

import re
import warnings

from anygemm.checkpoints.settings import Settings
from anygemm.errors import Unsupported

_READ = """
    quant_method bits w_bit group_size q_group_size desc_act dynamic format checkpoint_format pack_dtype meta version
    config_groups sparsity_config weight_block_size weight_scale_method weight_scale_semantics scale_fmt quant_algo
    quantized_layers load_in_4bit load_in_8bit
"""
# How the codes were chosen, which layers were left, how activations are rounded, or which kernel its writer prefers.
_HARMLESS = """
    method sym zero_point lm_head static_groups true_sequential act_group_aware damp_percent damp_auto_increment mse
    dataset tokenizer batch_size model_seqlen pad_token_id max_input_length cache_block_outputs block_name_to_quantize
    module_name_preceding_first_block modules_in_block_to_quantize model_name_or_path model_file_base_name backend
    use_cuda_fp16 use_exllama disable_exllama exllama_config do_fuse fuse_max_seq_len modules_to_fuse pack_impl
    modules_to_not_convert modules_to_convert ignore ignored_layers exclude_modules producer quantization_status
    global_compression_ratio kv_cache_scheme kv_cache_quant_algo activation_scheme fmt dequantize run_compressed
    weights block activations scale_format skip embeddings
"""
_KNOWN = frozenset((_READ + _HARMLESS).split())
_BITSANDBYTES = ("bnb_4bit_", "llm_int8_", "_load_in_")
_CHANGES_MEANING = re.compile(
    "rotat|hadamard|transform|permut|reorder|spars|semantic|encod|layout|marlin|adapter|order"
)


def check_keys(settings: Settings) -> None:
    """Refuse a key that gives the codes another meaning, and warn of any other that is unknown and set."""
    unknown = [
        key
        for key, value in settings.values.items()
        if value and key not in _KNOWN and not key.startswith(_BITSANDBYTES)
    ]
    for key in unknown:
        if _CHANGES_MEANING.search(key.lower()):
            raise Unsupported(
                f"{settings.path}: {key!r} is {str(settings.values[key])[:80]!r}, which changes what the codes mean in "
                "a way that anygemm does not undo"
            )
    if unknown:
        names = ", ".join(map(repr, unknown))
        warnings.warn(f"{settings.path}: anygemm does not know {names}, and reads the weights without", stacklevel=4)

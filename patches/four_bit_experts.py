"""Loading a mixture's experts in 4 bits, which transformers' own quantiser leaves as they are.

Each stack is quantised as it is read, so the whole model is never held unquantised. Its parameter
then holds the packed bytes, and only `patches.experts` can compute with it.
"""

import copy
from typing import Any

from torch import Tensor, nn
from transformers import BitsAndBytesConfig, PreTrainedModel
from transformers.integrations.bitsandbytes import Bnb4bitQuantize
from transformers.quantizers.auto import register_quantizer
from transformers.quantizers.quantizer_bnb_4bit import Bnb4BitHfQuantizer
from transformers.quantizers.quantizers_utils import get_module_from_name
from transformers.utils.quantization_config import QuantizationMethod

from hf_attn.layers.mixture import BLOCK, FourBitStack
from hf_attn.models.parts import model_parts
from hf_attn.patches import experts

METHOD = "hf_attn_4bit"


def with_experts(config: BitsAndBytesConfig) -> BitsAndBytesConfig:
    """A 4-bit configuration under which `from_pretrained` quantises the experts too."""
    config = copy.copy(config)
    config.quant_method = METHOD  # type: ignore[assignment]
    return config


@register_quantizer(METHOD)
class _Quantizer(Bnb4BitHfQuantizer):
    def __init__(self, quantization_config: BitsAndBytesConfig, **kwargs: object) -> None:
        config = copy.copy(quantization_config)
        config.quant_method = QuantizationMethod.BITS_AND_BYTES  # which peft and Trainer look for
        super().__init__(config, **kwargs)

    def _process_model_before_weight_loading(self, model: Any, *args: Any, **kwargs: Any) -> None:
        super()._process_model_before_weight_loading(model, *args, **kwargs)
        for module in experts.routable(model_parts(model)[1]):
            stacks = (getattr(module, name) for name in experts.stack_names(module))
            if not any(stack[0].numel() % BLOCK for stack in stacks):
                vars(module)[experts.FOUR_BITS] = {}
        experts.keep_routed(model)

    def param_needs_quantization(self, model: PreTrainedModel, name: str, **kwargs: Any) -> bool:  # type: ignore[override]
        return _is_stack(model, name) or super().param_needs_quantization(model, name, **kwargs)

    def get_quantize_ops(self) -> Bnb4bitQuantize:
        return _Quantize(self)


class _Quantize(Bnb4bitQuantize):
    def convert(self, input_dict: dict[str, Any], **kwargs: Any) -> dict[str, Tensor]:  # type: ignore[override]
        model = kwargs["model"]
        converted: dict[str, Tensor] = {}
        for path, value in input_dict.items():
            if not _is_stack(model, path):
                converted |= super().convert({path: value}, **kwargs)
                continue
            module, name = get_module_from_name(model, path)
            value = value[0] if isinstance(value, list) else value
            if value.shape != getattr(module, name).shape:
                raise ValueError(f"{path} has another shape than the model's config describes")
            stack = vars(module)[experts.FOUR_BITS][name] = FourBitStack.of(value)
            converted[path] = packed = nn.Parameter(stack.packed, requires_grad=False)
            vars(packed)["ds_shape"] = stack.shape  # where peft reads the size of a packed weight
        return converted


def _is_stack(model: PreTrainedModel, path: str) -> bool:
    module, name = get_module_from_name(model, path)
    return experts.FOUR_BITS in vars(module) and name in experts.stack_names(module)

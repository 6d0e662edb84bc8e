"""Spreading a mixture's experts over the ranks, and counting the tokens that each expert gets.

transformers does the sharding and the exchange of tokens. Adapters stay whole on every rank.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from hf_attn.errors import InputError
from hf_attn.models.parts import model_parts, spread_over, uses_experts_interface
from hf_attn.parallel.metadata import DPMetadata, gather_one_each
from hf_attn.parallel.ranks import is_sharded
from hf_attn.patches.experts import keep_routed
from hf_attn.planning.passes import Purpose
from hf_attn.training.arguments import PackedTrainingArguments
from hf_attn.training.micro_batch import MicroBatch

AT_LOADING = "Load the model with distributed_config=DistributedConfig(fsdp_size=RANKS, ep_size=N)"


def layout_for(model: PreTrainedModel, args: PackedTrainingArguments, **more: object) -> Any:
    """The `DistributedConfig` for `args.expert_parallel`. The model may be on the meta device."""
    from transformers.distributed import DistributedConfig

    size, name = args.expert_parallel, type(model).__name__
    counts = {
        len(x.get_parameter("down_proj")) for x in model.modules() if uses_experts_interface(x)
    }
    if not hasattr(DistributedConfig, "ep_size"):
        raise InputError("expert_parallel needs a newer transformers: upgrade it")
    if not counts or "ep_dispatch_experts" not in model.ep_plan.values():
        raise InputError(
            f"{name} has no experts that transformers can spread over the ranks. Leave "
            "expert_parallel out, and shard the model with FSDP if it does not fit."
        )
    if args.world_size % size:
        raise InputError(
            f"expert_parallel={size} needs a multiple of that many processes, got "
            f"{args.world_size}. Launch with torchrun --nproc_per_node N, or set it to 1."
        )
    if any(count % size for count in counts):
        raise InputError(f"expert_parallel={size} must divide the model's {min(counts)} experts")
    settings: Any = {"fsdp_size": args.world_size, "ep_size": size} | more
    return DistributedConfig(**settings)


def distribute(model: nn.Module, args: PackedTrainingArguments) -> None:
    """Shard a loaded model in place, as `from_pretrained` would have."""
    root = model_parts(model)[0]
    keep_routed(model)
    if spread_over(model) == args.expert_parallel:
        return
    if is_sharded(root):
        raise InputError(f"the model is sharded already, in another way. {AT_LOADING}.")
    if getattr(root, "is_quantized", False):
        raise InputError("quantised weights cannot be sharded: leave expert_parallel out")
    with _without_adapters(root):
        layout, _, meshes = root.prepare_distribute_model(layout_for(root, args))
        root.maybe_distribute_model(root, layout, meshes)
    for weight in model.parameters():
        if type(weight) is nn.Parameter:
            weight.data = weight.data.to(args.device)


@contextmanager
def _without_adapters(model: nn.Module) -> Iterator[None]:
    """transformers' plans name the layers as they are before peft wraps them."""
    if any(hasattr(module, "original_module") for module in model.modules()):
        raise InputError(f"modules_to_save cannot be sharded afterwards. {AT_LOADING}.")
    with ExitStack() as afterwards:
        for parent in model.modules():
            for name, child in list(parent.named_children()):
                if "base_layer" in child._modules:
                    afterwards.callback(setattr, parent, name, child)
                    setattr(parent, name, child.get_base_layer())  # type: ignore[operator]
        yield


class ExpertLoad:
    """Counts the tokens that this rank sends to each expert, in one step.

    Attributes:
        busiest: After `gather`, the most tokens that any expert got, over its layer's mean.
    """

    def __init__(self, model: nn.Module) -> None:
        self._layers = list(filter(uses_experts_interface, model_parts(model)[1].modules()))
        self._spread = spread_over(model)
        self._sent: dict[nn.Module, Tensor] = {}
        self.busiest: Tensor | None = None

    @contextmanager
    def counting(self, batch: MicroBatch) -> Iterator[None]:
        """Around a pass. Previews and filler count for nothing, and a checkpointed layer once."""
        counts, seen = bool(batch.samples) and batch.plan.purpose is Purpose.LOSS, set()

        def count(experts: Any, given: tuple[Tensor, ...]) -> None:
            if experts not in seen:
                seen.add(experts)
                chosen, total = given[1].flatten(), experts.num_experts * self._spread
                sent = self._sent.setdefault(experts, chosen.new_zeros(total + 1))
                sent.scatter_add_(0, chosen.clamp(max=total), torch.full_like(chosen, counts))

        with ExitStack() as hooks:
            for experts in self._layers:
                hooks.enter_context(experts.register_forward_pre_hook(count))
            yield

    def gather(self, metadata: DPMetadata, device: torch.device) -> None:
        """Every rank calls this after the last pass. Nothing here waits for the device."""
        if not self._sent:
            return
        own = torch.stack([sent[:-1].to(device) for sent in self._sent.values()])
        sent = gather_one_each(own, metadata)  # [ranks, layers, experts]
        ranks = len(sent)
        processes = torch.distributed.get_world_size() if self._spread > 1 else ranks
        group = self._spread * ranks // processes  # A tensor-parallel group is one rank.
        by_owner = sent.sum(dim=1).view(ranks // group, group, group, -1)
        metadata.record_expert_tokens(by_owner.sum(dim=(1, 3)).flatten())
        load = sent.sum(dim=0).float()
        self.busiest = (load.amax(dim=1) / load.mean(dim=1)).max()

"""Chooses the weights that get low-rank adapters, and has PEFT add them."""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

import overbrim
from overbrim.errors import InvalidInput
from overbrim.finetune.settings import split_names

DEFAULT_RANK = 16
NEED_LORA = ("lora_rank", "lora_alpha", "lora_targets", "merge", "quantize")
_IN_BLOCK = re.compile(r"\.\d+\.")
_TOWER = re.compile("vision|visual|image|audio")
# Beside experts, models route to the keys of sparse attention, to patches and to residual streams.
_ROUTERS = ("router", "indexer", "patcher", "altup")
_FUSED = "gate_up_proj"
# What a stack of experts is called in checkpoints that hold one matrix for each expert.
_HALVES = (("gate_proj", "w1"), ("up_proj", "w3"))
_OTHER_NAMES = {"down_proj": ("w2",)}


@dataclass(frozen=True, kw_only=True)
class Lora:
    rank: int
    alpha: int
    # None for the default.
    targets: tuple[str, ...] | None

    @staticmethod
    def from_options(options: Mapping[str, Any]) -> Lora | None:
        if not options["lora"]:
            for name in (name for name in NEED_LORA if options.get(name) not in (None, False)):
                flag = name.replace("_", "-")
                raise InvalidInput(f"Options such as --{flag} need --lora. Add it.")
            return None
        rank = options["lora_rank"] or DEFAULT_RANK
        targets = split_names("--lora-targets", options["lora_targets"])
        return Lora(rank=rank, alpha=options.get("lora_alpha") or 2 * rank, targets=targets)

    def choose_targets(self, model: nn.Module) -> dict[str, Any]:
        """Return the fields of ``peft.LoraConfig`` that say what is adapted.

        By default that is every projection in the blocks, experts included and routers not.
        """
        candidates = list(_candidates(model))
        if self.targets is None:
            chosen = [each for each in candidates if each.by_default]
            names = {each.path.rpartition(".")[2] for each in chosen if not each.is_parameter}
        else:
            asking = {c: found for c in candidates if (found := c.names_among(self.targets))}
            _refuse_unknown(set(self.targets).difference(*asking.values()), candidates)
            chosen = list(asking)
            names = {name for each in chosen if not each.is_parameter for name in asking[each]}
        paths = {each.path for each in chosen}
        # A fused stack is two projections, and PEFT gives it twice the rank in the models it knows.
        fused = {re.escape(each.short_name) for each in chosen if each.is_fused}
        return {
            "target_modules": sorted(names),
            "exclude_modules": [
                path
                for path, _ in model.named_modules()
                if path not in paths and any(_ends_with(path, name) for name in names)
            ],
            "target_parameters": _parameter_names(model, chosen),
            "rank_pattern": dict.fromkeys(sorted(fused), 2 * self.rank),
            "alpha_pattern": dict.fromkeys(sorted(fused), 2 * self.alpha),
        }

    def unrecorded_targets(self, model: nn.Module) -> dict[str, Any]:
        """Return the targets of a run whose checkpoint has none: before 0.3, PEFT chose them."""
        kinds = nn.Linear, nn.Conv2d, nn.Conv3d
        layers = ((path, each) for path, each in model.named_modules() if isinstance(each, kinds))
        frozen = [path for path, layer in layers if not layer.weight.requires_grad]
        names = list(self.targets) if self.targets else "all-linear"
        return {"target_modules": names, "exclude_modules": frozen}

    def apply(self, model: Any, targets: Mapping[str, Any], device: torch.device) -> Any:
        import peft
        from transformers.pytorch_utils import Conv1D

        # Without target_modules, even empty, PEFT 0.18 would add its defaults for the model.
        given = {key: value for key, value in targets.items() if value or key == "target_modules"}
        config = peft.LoraConfig(
            task_type="CAUSAL_LM",
            r=self.rank,
            lora_alpha=self.alpha,
            fan_in_fan_out=any(isinstance(module, Conv1D) for module in model.modules()),
            # A copy, since PEFT adds to the patterns.
            **{name: copy.copy(value) for name, value in given.items()},
        )
        if model.config.model_type == "reformer":  # Its blocks' backward starts from their input.
            model.enable_input_require_grads()
        try:
            with overbrim.lazy_init(), device:
                return peft.get_peft_model(model, config)
        except (AttributeError, TypeError, ValueError) as error:
            fix = "Name other layers with --lora-targets" if self.targets else "Leave --lora out"
            raise InvalidInput(
                f"PEFT cannot adapt this {model.config.model_type} model. {fix}. Cause: {error}"
            ) from error

    def describe(self, model: Any) -> str:
        trained = sum(param.numel() for param in model.parameters() if param.requires_grad)
        names = ", ".join(adapted_names(model))
        return f"LoRA of rank {self.rank} trains {trained:,} parameters, on {names}."


@dataclass(frozen=True)
class _Candidate:
    """A module, or a bare parameter such as a stack of experts."""

    path: str
    is_parameter: bool
    by_default: bool

    @property
    def short_name(self) -> str:
        """The end of the path, which is the same in every block."""
        return _IN_BLOCK.split(self.path, 1)[-1]

    @property
    def is_fused(self) -> bool:
        return self.is_parameter and self.path.endswith(f".{_FUSED}")

    def names_among(self, wanted: Sequence[str]) -> list[str]:
        """Return the names that ask for this candidate."""
        if not self.is_parameter:
            return [name for name in wanted if _ends_with(self.path, name)]
        owner, _, leaf = self.path.rpartition(".")

        def asking_for(*leaves: str) -> list[str]:
            return [n for n in wanted if any(_ends_with(f"{owner}.{each}", n) for each in leaves)]

        whole = asking_for(leaf, *_OTHER_NAMES.get(leaf, ()))
        whole += [name for name in wanted if _ends_with(owner, name)]
        gate, up = (asking_for(*leaves) if self.is_fused else [] for leaves in _HALVES)
        if bool(gate) != bool(up) and not whole:
            raise InvalidInput(
                f"--lora-targets names {(gate or up)[0]!r}, which is half of {self.short_name}: "
                "the experts' gate and up projections are one matrix. Name gate_proj and up_proj, "
                "or leave the experts out with a longer name, such as mlp.up_proj."
            )
        return whole + gate + up


def _ends_with(path: str, name: str) -> bool:
    return f".{path}".endswith(f".{name}")


def _candidates(module: nn.Module, path: str = "", default: bool = True) -> Iterator[_Candidate]:
    """Yield every layer with trainable weights. Frozen ones, as in a vision tower, see no text."""
    from transformers.pytorch_utils import Conv1D

    kind, own = type(module).__name__, dict(module.named_parameters(recurse=False))
    own = {name: param for name, param in own.items() if param.requires_grad}
    usual = default and bool(_IN_BLOCK.search(path))
    if "Expert" in kind and (stacks := [name for name in own if own[name].ndim == 3]):
        yield from (_Candidate(f"{path}.{name}", True, usual) for name in stacks)
    elif isinstance(module, nn.Linear | Conv1D) and own:
        # PEFT would take a block-diagonal matrix for a dense one.
        yield _Candidate(path, False, usual and "Grouped" not in kind)
    elif "Router" in kind and "weight" in own:
        yield _Candidate(f"{path}.weight", True, False)
    elif path and own:
        yield _Candidate(path, False, False)
    for name, child in module.named_children():
        inner_default = default and not _is_left_alone(module, name, child)
        yield from _candidates(child, f"{path}.{name}".lstrip("."), inner_default)


def _is_left_alone(parent: nn.Module, name: str, child: nn.Module) -> bool:
    """Return whether the default leaves out ``child`` and all that is inside it."""
    if name.endswith(_ROUTERS) or (name.endswith("gate") and hasattr(parent, "experts")):
        return True
    if _TOWER.search(name) or "CrossAttention" in type(child).__name__:  # They see no text.
        return True
    # Mamba's mixers read these layers' weights without calling them, and so skip an adapter.
    return name in ("dt_proj", "out_proj") and hasattr(parent, "A_log") and hasattr(parent, "D")


def _parameter_names(model: nn.Module, chosen: Sequence[_Candidate]) -> list[str]:
    """Name each by its place in a block, unless that would take in others too."""
    stacks = [each for each in chosen if each.is_parameter]
    others = {path for path, _ in model.named_parameters()} - {each.path for each in stacks}
    short = {each.short_name for each in stacks}
    clashing = {name for name in short if any(_ends_with(path, name) for path in others)}
    return sorted({e.path if e.short_name in clashing else e.short_name for e in stacks})


def _refuse_unknown(names: set[str], candidates: Sequence[_Candidate]) -> None:
    for name in sorted(names):
        known = dict.fromkeys(each.short_name for each in candidates if each.by_default)
        raise InvalidInput(
            f"--lora-targets names {name!r}, which the language model does not have. Give ends of "
            f"these names, or leave the option out for all of them: {', '.join(known)}."
        )


def adapted_names(model: Any) -> list[str]:
    """Return what PEFT did adapt, with one name for the same layer of every block."""
    paths = [*model.targeted_module_names, *model.targeted_parameter_names]
    return list(dict.fromkeys(_IN_BLOCK.sub(".*.", _IN_BLOCK.split(p, 1)[-1]) for p in paths))

"""Chooses the weights of a language model that get adapters, and names them as PEFT takes them."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from torch import nn

from overbrim.errors import InvalidInput

_IN_BLOCK = re.compile(r"\.\d+\.")
_TOWER = re.compile("vision|visual|image|audio")
# Beside experts, models route to the keys of sparse attention, to patches and to residual streams.
_ROUTERS = ("router", "indexer", "patcher", "altup")
_FUSED = "gate_up_proj"
# What a stack of experts is called in checkpoints that hold one matrix for each expert.
_HALVES = (("gate_proj", "w1"), ("up_proj", "w3"))
_OTHER_NAMES = {"down_proj": ("w2",)}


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


def choose_targets(
    model: nn.Module, wanted: Sequence[str] | None, rank: int, alpha: int
) -> dict[str, Any]:
    """Return the fields of ``peft.LoraConfig`` that say what is adapted.

    By default that is every projection in the blocks, experts included and routers not.
    """
    candidates = list(_candidates(model))
    if wanted is None:
        chosen = [each for each in candidates if each.by_default]
        names = {each.path.rpartition(".")[2] for each in chosen if not each.is_parameter}
    else:
        asking = {each: found for each in candidates if (found := each.names_among(wanted))}
        _refuse_unknown(set(wanted).difference(*asking.values()), candidates)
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
        "rank_pattern": dict.fromkeys(sorted(fused), 2 * rank),
        "alpha_pattern": dict.fromkeys(sorted(fused), 2 * alpha),
    }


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


def unrecorded_targets(model: nn.Module, wanted: Sequence[str] | None) -> dict[str, Any]:
    """Return the targets of a run whose checkpoint has none: before 0.3, PEFT chose them."""
    frozen = [
        path
        for path, module in model.named_modules()
        if isinstance(module, nn.Linear | nn.Conv2d | nn.Conv3d) and not module.weight.requires_grad
    ]
    return {"target_modules": list(wanted) if wanted else "all-linear", "exclude_modules": frozen}


def adapted_names(model: Any) -> list[str]:
    """Return what PEFT did adapt, with one name for the same layer of every block."""
    paths = [*model.targeted_module_names, *model.targeted_parameter_names]
    return list(dict.fromkeys(_IN_BLOCK.sub(".*.", _IN_BLOCK.split(p, 1)[-1]) for p in paths))

"""What a folder needs beyond tensors, for diffusers to load it. It is not imported here."""

from __future__ import annotations

import sys
from pathlib import Path
from typing import Any
from unittest.mock import patch

from torch import Tensor

STEM = "diffusion_pytorch_model"


def is_diffusion_model(model: Any) -> bool:
    modeling = sys.modules.get("diffusers.models.modeling_utils")
    return isinstance(model, getattr(modeling, "ModelMixin", ()))


def write_adapters(model: Any, state: dict[str, Tensor], folder: Path) -> None:
    """``save_lora_adapter`` takes no state dict, and would ask the model for a whole one."""
    with patch.object(model, "state_dict", lambda *args, **kwargs: dict(state)):
        for name in model.peft_config:
            model.save_lora_adapter(str(folder if name == "default" else folder / name), name)

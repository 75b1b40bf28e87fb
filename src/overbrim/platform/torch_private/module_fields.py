"""The attributes that ``nn.Module`` keeps for its own use."""

from torch import nn

# The methods behind ``state_dict``, and behind ``to``, ``half`` and their kin.
SAVE_METHOD, APPLY_METHOD = "_save_to_state_dict", "_apply"
# The method behind ``load_state_dict``, for one module's own tensors.
LOAD_METHOD = "_load_from_state_dict"
# What ``__call__`` runs: the hooks, and ``forward`` between them.
CALL_METHOD = "_call_impl"
_ALL = frozenset(vars(nn.Module()))
# The tables of hooks, and the flags that go with them.
HOOK_FIELDS = frozenset(name for name in _ALL if "hook" in name)
HOOK_FLAGS = {
    "_forward_pre_hooks_with_kwargs": "_forward_pre_hooks",
    "_forward_hooks_with_kwargs": "_forward_hooks",
    "_forward_hooks_always_called": "_forward_hooks",
}
PARAMETERS = "_parameters"
FORWARD_HOOKS = "_forward_pre_hooks", "_forward_hooks"
MEMBER_TABLES = PARAMETERS, "_buffers", "_modules"
# All but the buffers, which a forward may replace with what it computed.
BOOKKEEPING_FIELDS = _ALL - {"_buffers"}

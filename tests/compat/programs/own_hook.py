"""A user's op hook. The tests copy it to ``colossalai/engine/ophooks/``."""

import torch
from colossalai.registry import OPHOOKS
from colossalai.utils import get_current_device
from colossalai.utils.memory_utils.utils import colo_model_data_tensor_move_inline

from ._base_ophook import BaseOpHook


@OPHOOKS.register_module
class ZeroHook(BaseOpHook):
    def __init__(self, strategy, collector, group=None):
        super().__init__()
        self.strategy, self.collector, self.group = strategy, collector, group
        self.device = torch.device(f"cuda:{get_current_device()}")

    def bring(self, module):
        states = [param.col_attr for param in module.parameters(recurse=False)]
        self.strategy.gather([state.sharded_data_tensor for state in states], self.group)
        for param in module.parameters(recurse=False):
            colo_model_data_tensor_move_inline(param.col_attr.sharded_data_tensor, self.device)
            param.data = param.col_attr.sharded_data_tensor.payload
        if self.collector:
            self.collector.sample_memstats()

    def put_away(self, module, *_):
        for param in module.parameters(recurse=False):
            self.strategy.shard([param.col_attr.sharded_data_tensor], self.group)
            param.col_attr.remove_torch_payload()

    post_fwd_exec = post_bwd_exec = put_away

    def pre_fwd_exec(self, module, *args):
        self.bring(module)

    def pre_bwd_exec(self, module, input, output):
        assert input[0].shape == output.shape
        self.bring(module)
        for param in module.parameters(recurse=False):
            if param.col_attr.bwd_count == 0 and param.grad is not None:
                assert param.col_attr.fp32_grad is None
                param.col_attr.fp32_grad, param.grad = param.grad.data, None
            param.col_attr.bwd_count += 1

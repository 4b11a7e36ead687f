"""The driver of GPTQ."""

from ...nn.layer import QuantLayer
from ..block_context import BlockContext
from ..gptq import gptq_block
from ..layers import install
from ..replay import Stream
from ..work_dir import read_weights, weights_to_bytes
from . import BlockOutputs, Driver


class GptqDriver(Driver):
    """Rounds each block on the inputs that the packed blocks before it give, and saves it in `work_dir`."""

    def calibrate_block(self, context: BlockContext) -> BlockOutputs:
        work_dir = context.workspace.work_dir
        if work_dir and (saved := work_dir.find(context.file_name)):
            dense = context.run_dense()
            for name, weight in read_weights(saved).items():
                install(self.model.get_submodule(name), weight.to(context.workspace.device))
            return BlockOutputs(dense, context.run_quantized())
        outputs = BlockOutputs(self.pack_block(context), context.run_quantized())
        if work_dir:
            packed = [layer for layer in context.schemes if isinstance(layer, QuantLayer)]
            weights = {context.names[layer]: layer.stored() for layer in packed}
            work_dir.write(context.file_name, weights_to_bytes(weights))
        return outputs

    def pack_block(self, context: BlockContext) -> Stream:
        """Packs the block's layers, and returns the outputs that the block gave while it was dense."""
        dense, _ = gptq_block(context)
        return dense

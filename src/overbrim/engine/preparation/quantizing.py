"""Choose the frozen matrices that are stored quantized, and store them."""

from __future__ import annotations

import re
import warnings
from collections.abc import Iterator, Mapping

import torch
from torch import Tensor, nn

from overbrim.blocks.search import find_blocks
from overbrim.chunks.chunk import Slot
from overbrim.chunks.quantized import PartStream
from overbrim.distributed.group import Group
from overbrim.distributed.mesh import Mesh
from overbrim.engine.preparation.precision import adapter_ids, declared_fp32
from overbrim.engine.preparation.prequantized import find_prequantized, values_in_parts
from overbrim.errors import InvalidInput, Unsupported
from overbrim.kernels.quantized import Codec
from overbrim.memory.arrays import BLOCK_NUMEL, blocks, shifted, write

# Never quantized: weights with two dimensions that are no matmul's, and small, sensitive ones.
_KEPT_MODULES = re.compile(r"Embedding|Norm|Router|Gate\b|Conv1d|ConvTranspose1d")
_KEPT_NAMES = re.compile("bias|A_log|table")
_DIGEST_MULTIPLIER = 0x2545F4914F6CDD1D


def refuse_quantized_modules(model: nn.Module) -> None:
    """Raise if another library has quantized the model: a cast would destroy its packed codes."""
    for name, module in model.named_modules():
        kinds = [type(module), *map(type, module.parameters(recurse=False))]
        if (quantizer := getattr(module, "hf_quantizer", None)) is not None:
            method = quantizer.quantization_config.quant_method
            library = getattr(method, "value", method)
        elif any(map(_is_packed, kinds)):
            library = "bitsandbytes"
        else:
            continue
        raise Unsupported(
            f"{name or 'The model'} is quantized with {library}, and Overbrim stores quantized "
            "weights itself. Load the model with overbrim.from_pretrained(name), and give that a "
            "BitsAndBytesConfig, or set Config(quantize='nf4') or another format. A checkpoint "
            "that is already quantized needs neither."
        )


def _is_packed(kind: type) -> bool:
    """Return whether a module or parameter class is one of bitsandbytes' 4-bit or 8-bit ones."""
    bases = (base for base in kind.__mro__ if base.__module__.startswith("bitsandbytes."))
    return any(re.search("4bit|8bit|Int8", base.__name__) for base in bases)


def quantizable_ids(model: nn.Module) -> set[int]:
    """Return the ids of the matrices and expert stacks that ``Config.quantize`` applies to.

    Only the repeated blocks may use them. Adapters, embeddings, norms, routers and weights declared
    as fp32 are left out.
    """
    inside = {id(module) for block in find_blocks(model) for module in block.modules()}
    found, kept = set(), adapter_ids(model) | set(map(id, declared_fp32(model, torch.bfloat16)))
    for module in model.modules():
        kinds = " ".join(kind.__name__ for kind in type(module).__mro__)
        may = id(module) in inside and not _KEPT_MODULES.search(kinds)
        for name, param in module.named_parameters(recurse=False):
            is_matrix = param.dim() in (2, 3) and min(param.shape[-2:]) > 1
            if may and is_matrix and not _KEPT_NAMES.search(name):
                found.add(id(param))
            else:
                kept.add(id(param))
    return found - kept


def transposed_ids(model: nn.Module) -> set[int]:
    """Return the ids of the parameters whose modules keep their matrices as (in, out)."""
    return {
        id(param)
        for module in model.modules()
        if vars(module).get("is_transposed") is True or type(module).__name__ == "Conv1D"
        for param in module.parameters(recurse=False)
    }


def choose_codecs(
    model: nn.Module, frozen: Mapping[str, nn.Parameter], kind: str | None
) -> dict[int, Codec]:
    """Return a codec, by id, for each ``frozen`` parameter that is to be stored quantized.

    ``kind`` is ``Config.quantize``. A weight that its checkpoint has quantized keeps that codec, or
    is stored dense if its blocks cannot be reused. It is never quantized twice.
    """
    codecs, dense, wanted = {}, [], quantizable_ids(model) if kind else set()
    transposed = transposed_ids(model)
    for name, param in frozen.items():
        if (found := find_prequantized(param)) is None:
            if kind is not None and id(param) in wanted:
                banded = Codec.for_transposed(kind, *param.shape[-2:])
                codecs[id(param)] = banded if id(param) in transposed else Codec(kind)
        elif kind not in (None, found.codec.kind):
            raise InvalidInput(
                f"{name} is {found.codec.kind} in its checkpoint or by its quantization_config, "
                f"and quantize={kind!r} would round it a second time. Leave quantize unset, which "
                "keeps it as it is."
            )
        elif found.read is not None:
            codecs[id(param)] = found.codec
        else:
            dense.append(name)
    others = (each for each in model.named_parameters() if each[0] not in frozen)
    dense += [name for name, param in others if find_prequantized(param) is not None]
    if dense:
        warnings.warn(
            f"{len(dense)} quantized matrices, such as {dense[0]}, are stored dense, which takes "
            "more memory: they were rearranged, edited or ignored, work in another dtype than most "
            "of the model, or their scales are not shared by whole runs of weights in a row, as "
            "with GPTQ's activation order or GPT-2's Conv1D.",
            stacklevel=2,
        )
    return codecs


def store_quantized(slot: Slot, mesh: Mesh, where: torch.device) -> None:
    """Quantize a parameter on rank 0, and store each rank's piece in its shard. Collective."""
    codec = slot.chunk.format.codec
    assert codec is not None
    _store(slot, _packed_parts(slot, codec, where) if mesh.rank == 0 else None, mesh.world, where)


def replace_quantized(slot: Slot, values: Tensor, where: torch.device) -> None:
    """In a barrier, replace a quantized weight with ``values``, which each rank quantizes."""
    codec, flat = slot.chunk.format.codec, values.reshape(-1)
    assert codec is not None
    packed = (codec.quantize(flat[part].to(where)) for part in _parts(slot, codec))
    _store(slot, packed, Group(), where)


def _store(slot: Slot, mine: Iterator[Tensor] | None, group: Group, where: torch.device) -> None:
    """Broadcast the quantized blocks that ``mine`` yields, and store this rank's piece of them.

    ``mine`` is None on ranks that receive. ``slot.digest`` becomes a checksum of all the blocks.
    """
    chunk, codec = slot.chunk, slot.chunk.format.codec
    assert codec is not None
    place, digest = slot.packed_range(), torch.zeros((), dtype=torch.int64, device=where)
    for block in _parts(slot, codec):
        first, last = codec.words(block.start), codec.words(block.stop)
        packed = digest.new_empty(last - first, dtype=torch.int32) if mine is None else next(mine)
        group.broadcast(packed)
        digest += _digest(packed, first)
        part = slice(max(first, place.span.start), min(last, place.span.stop))
        if part.start < part.stop:
            write(chunk.shard.weights, place.in_shard(part), packed[shifted(part, -first)])
    slot.digest = int(digest)


def _parts(slot: Slot, codec: Codec) -> list[slice]:
    """Cut a flat parameter into runs of whole blocks, so that temporaries stay small."""
    return blocks(slice(0, slot.numel), -(-BLOCK_NUMEL // codec.block_numel) * codec.block_numel)


def _packed_parts(slot: Slot, codec: Codec, where: torch.device) -> Iterator[Tensor]:
    """Yield a parameter's quantized blocks in parts: the checkpoint's own, or newly quantized."""
    numels = [part.stop - part.start for part in _parts(slot, codec)]
    if (found := find_prequantized(slot.param, where)) is not None and found.read is not None:
        words = PartStream(found.read())
        return (words.joined(codec.words(numel), where) for numel in numels)
    values = PartStream(values_in_parts(slot.param))
    return (codec.quantize(values.joined(numel, where)) for numel in numels)


def _digest(packed: Tensor, first: int) -> Tensor:
    """Return a checksum of int32 words that start at index ``first``.

    It is a wrapping integer sum, so it is the same on any device and for any split into parts.
    """
    mixed = torch.arange(first, first + len(packed), device=packed.device) << 32
    mixed = mixed.add_(packed).mul_(_DIGEST_MULTIPLIER)
    return mixed.bitwise_xor_(mixed >> 32).sum()

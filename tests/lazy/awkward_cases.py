"""More constructors of the kinds in ``tests.support.lazy_cases``. Each tampers with a module."""

import contextlib
import copy
import io
import math
import pickle
import threading

import numpy as np
import torch
from torch import nn
from torch.nn.utils import parametrizations, prune

AWKWARD_CASES = {}


def case(tamper):
    def build():
        model = nn.Module()
        model.a, model.b = nn.Linear(6, 6), nn.Linear(6, 6)
        tamper(model)
        model.last = nn.Linear(2, 2)  # Shows a generator that was left in the wrong place.
        return model

    AWKWARD_CASES[tamper.__name__] = build
    return tamper


@case
def read_before_later_write(m):
    m.before = m.a.weight.detach() * 2
    m.a.weight.data.add_(1)
    m.b.weight.data.copy_(m.a.weight.T)
    m.a.weight.data.zero_()


@case
def view_taken_before_write(m):
    m.register_buffer("row", m.a.weight.data[1])
    nn.init.normal_(m.a.weight)
    m.row.mul_(3)


@case
def parameters_on_one_storage(m):
    flat = torch.randn(20)
    m.p, m.q = nn.Parameter(flat[:8].view(2, 4)), nn.Parameter(flat[8:])
    m.b.weight.data = m.a.weight.data.T
    flat.mul_(2)


@case
def copy_within_a_storage(m):
    weight = m.a.weight.data
    weight[:3].copy_(weight[3:])
    weight.copy_(weight)
    weight.fill_(weight[0, 0].clone())
    m.b.weight.data.mul_(m.b.weight.data)


@case
def stale_alias_after_data_assignment(m):
    m.old = m.a.weight.data
    m.a.weight.data = torch.rand(3, 3)
    m.old.add_(1)


@case
def shape_changes_in_place(m):
    m.t = torch.randn(2, 3).t_().unsqueeze_(0)
    m.grown = torch.randn(4).resize_(3, 4)
    m.grown[1:].uniform_()
    m.shrunk = torch.randn(9).resize_(2, 2)
    m.out = torch.randn(3, 3, out=torch.empty(0))
    m.pair = torch.sort(torch.rand(5), out=(torch.empty(5), torch.empty(5, dtype=torch.long)))[:]


@case
def set_storage(m):
    m.t = torch.zeros(2).set_(m.a.bias.data)
    m.u = torch.empty(0).set_(m.b.bias.data)
    m.v = torch.zeros(1).set_(m.b.weight.untyped_storage(), 2, (3,), (2,))
    m.t.add_(1)
    m.b.bias.data.mul_(2)


@case
def reinterpreted_bits(m):
    m.a.weight.data.view(torch.int32).bitwise_and_(-256)
    m.z = torch.randn(3, dtype=torch.complex64)
    m.conjugate = m.z.conj()
    m.imaginary = m.z.conj().imag * 2
    torch.view_as_real(m.z)[:, 0] = 1.0


@case
def masks_and_indices(m):
    weight = m.a.weight.data
    weight[weight < 0] = 0.0
    weight[[0, 2], [1, 3]] = torch.tensor([5.0, 6.0])
    m.kept = m.b.weight.data[m.b.weight > 0]
    m.where = weight.nonzero()
    m.unique = torch.randint(5, (9,)).unique()
    m.repeated = torch.arange(3).repeat_interleave(torch.tensor([1, 2, 3]))
    m.hot = nn.functional.one_hot(torch.randperm(4))
    m.parts = torch.tensor_split(torch.rand(6), torch.tensor([1, 4], device="cpu"))


@case
def many_distributions(m):
    m.draws = [
        torch.randperm(7),
        torch.bernoulli(torch.rand(9)),
        torch.multinomial(torch.rand(9), 3),
        torch.poisson(torch.rand(9) * 30),
        torch.normal(torch.arange(4.0), torch.rand(4)),
        torch.empty(5).exponential_(),
        torch.empty(5).bernoulli_(0.3),
        torch.empty(5).bernoulli_(torch.rand(5)),
        torch.randn_like(m.a.weight),
        torch.randint_like(m.a.bias, 9),
        torch.distributions.Beta(2.0, 3.0).sample((4,)),
        nn.functional.dropout(torch.ones(8)),
        torch.randn(3, dtype=torch.float64),
        torch.randn(1),
    ]


@case
def stock_initialisers(m):
    m.conv = nn.Conv2d(4, 4, 3)
    nn.init.dirac_(m.conv.weight)
    nn.init.sparse_(m.a.weight, 0.5)
    nn.init.trunc_normal_(m.b.weight, a=1.0, b=1.5)
    m.wide = nn.init.orthogonal_(torch.empty(3, 7), gain=2)
    m.embedding = nn.Embedding(5, 3, padding_idx=2)


@case
def decompositions(m):
    u, s, vh = torch.linalg.svd(m.a.weight.detach(), full_matrices=False)
    m.u, m.v = nn.Parameter(u * s), nn.Parameter(vh[:2])
    m.spectrum = torch.fft.rfft2(m.b.weight.detach())
    m.q = torch.linalg.qr(torch.randn(5, 5)).Q
    m.inverse = torch.linalg.inv(m.b.weight.detach())
    m.median = m.a.weight.detach().flatten().quantile(0.5)


@case
def reseeding(m):
    torch.manual_seed(5)
    m.x = torch.rand(3)
    with torch.random.fork_rng():
        m.y = torch.rand(3)
    state = torch.get_rng_state()
    m.z = torch.rand(3)
    torch.set_rng_state(state.clone())
    generator = torch.Generator(m.x.device).manual_seed(int(torch.randint(99, ())))
    m.own = torch.randn(4, generator=generator)
    m.own_state = generator.get_state()
    generator.manual_seed(0)


@case
def default_dtype(m):
    torch.set_default_dtype(torch.float64)
    try:
        m.c, m.ratio = nn.Linear(3, 3), torch.arange(5) / 3
    finally:
        torch.set_default_dtype(torch.float32)


@case
def autocast(m):
    with torch.autocast(m.a.weight.device.type, torch.bfloat16), torch.no_grad():
        m.product = m.a.weight @ m.b.weight


@case
def inference_mode(m):
    with torch.inference_mode():
        table = torch.randn(4, 3).to(torch.float64).reshape(2, 6).contiguous()
        m.total = table.sum().item()
    m.table = table.clone()


@case
def value_reads(m):
    scale = m.a.weight.detach().std()
    m.read = [float(scale), int(scale * 100), f"{scale:.3f}", str(m.a.bias), bool(scale > 0)]
    m.read += [math.sqrt(scale), list(range(torch.tensor(3))), torch.equal(scale, scale)]
    m.gathered = torch.tensor([scale, scale * 2])
    m.integers = torch.tensor([torch.tensor(1), torch.tensor(2) + 1])
    m.fresh = m.a.weight.new_tensor([1.0, 2.0]), m.a.weight.new(2, 2).fill_(1)
    m.b.weight.data /= m.b.weight.norm().item()


@case
def numpy_round_trips(m):
    m.cpu()
    m.spread = float(np.std(m.a.weight.detach().numpy()))
    m.a.bias.data.numpy()[:2] = 7.0
    array = m.b.weight.detach().numpy()
    m.before = m.b.weight.detach() + 0
    array *= 2
    m.b.weight.data.add_(1)
    m.seen = array.tolist()
    m.sines = torch.as_tensor(np.sin(np.asarray(torch.arange(4.0, device="cpu"))))


@case
def numpy_stays_shared(m):
    array = np.zeros(4, dtype=np.float32)
    m.shared = nn.Parameter(torch.from_numpy(array))
    m.copied, m.turned = torch.tensor(array), torch.tensor(np.eye(2, 3).T)
    m.sum = torch.ones(2, 4, device="cpu") + m.shared.detach()
    array += 1
    m.shared.data.add_(torch.rand(4, device="cpu"))
    m.seen = array.tolist()


@case
def data_from_and_to_real_tensors(m):
    m.a.bias.data = torch.from_numpy(np.ones(6, dtype=np.float32))
    m.a.bias.data = torch.rand(6)
    m.blank = nn.Parameter()
    m.blank.data = torch.rand(2, 2)
    m.double()


@case
def copies_of_everything(m):
    inner = nn.BatchNorm1d(3)
    inner.table = torch.rand(2, 3)
    inner.row = inner.table[1]
    inner.real = torch.from_numpy(np.arange(3.0))
    m.inner, m.copied = inner, copy.deepcopy(inner)
    m.copied.table.add_(inner.table)
    inner.row.zero_()
    m.pickled = pickle.loads(pickle.dumps(m.a))


@case
def state_dicts(m):
    m.b.load_state_dict(m.a.state_dict())
    file = io.BytesIO()
    torch.save(nn.Linear(6, 6).state_dict(), file)
    file.seek(0)
    m.a.load_state_dict(torch.load(file))


@case
def trial_forward(m):
    m.features = nn.Sequential(nn.Conv2d(1, 2, 3), nn.BatchNorm2d(2), nn.Dropout(), nn.Flatten())
    m.head = nn.Linear(m.features(torch.rand(2, 1, 5, 5)).shape[1], 2)


@case
def shapes_inferred_by_torch(m):
    m.late = nn.LazyLinear(3)
    m.late(torch.ones(1, 4))


@case
def recurrent_and_attention(m):
    m.lstm, m.attention = nn.LSTM(3, 4, 2), nn.MultiheadAttention(4, 2, add_bias_kv=True)
    for name, parameter in m.lstm.named_parameters():
        if "bias" in name:
            parameter.data[4:8].fill_(1.0)


@case
def reparametrized(m):
    parametrizations.spectral_norm(m.a)
    m.c = parametrizations.orthogonal(nn.Linear(3, 3))
    m.d = nn.utils.spectral_norm(nn.Linear(3, 3))
    prune.l1_unstructured(m.b, "weight", 0.5)


@case
def memory_formats(m):
    m.conv = nn.Conv2d(3, 4, 3).to(memory_format=torch.channels_last)
    nn.init.normal_(m.conv.weight)
    m.expanded = torch.rand(1, 3).expand(4, 3)
    m.a.type(torch.float16).requires_grad_(False)


@case
def skipped_and_meta_init(m):
    m.c = nn.utils.skip_init(nn.Linear, 3, 3, device=m.a.weight.device)
    m.c.reset_parameters()
    m.shape = list(m.a.weight.to("meta").shape)


@case
def sparse_tables(m):
    m.dense = torch.eye(3).to_sparse().mul(2).to_dense()


@case
def foreach_and_vectors(m):
    with torch.no_grad():
        torch._foreach_mul_(list(m.parameters()), 0.5)
        vector = nn.utils.parameters_to_vector(m.parameters())
        nn.utils.vector_to_parameters(vector.flip(0), m.parameters())


@case
def a_training_step(m):
    m.b(m.a(torch.rand(2, 6))).sum().backward()
    torch.optim.SGD(m.parameters(), lr=0.1, foreach=False).step()
    m.zero_grad()


@case
def another_thread(m):
    thread = threading.Thread(target=nn.init.normal_, args=(m.a.weight,))
    thread.start()
    thread.join()


@case
def caught_errors(m):
    with contextlib.suppress(RuntimeError):
        m.a.weight.data.copy_(torch.ones(5))
    with contextlib.suppress(RuntimeError):
        m.a.weight.data.uniform_(1, 0)


class Tagged(nn.Parameter):
    def __new__(cls, data, requires_grad=True, tag="none"):
        return super().__new__(cls, data, requires_grad)

    def __init__(self, data, requires_grad=True, tag="none"):
        self.tag = tag


class Direct(nn.Parameter):
    def __new__(cls, data, requires_grad=True):
        return torch.Tensor._make_subclass(cls, data, requires_grad)


@case
def parameter_classes(m):
    m.tagged, m.direct = Tagged(torch.rand(3), tag="x"), Direct(torch.rand(3))
    m.copied = copy.deepcopy(m.tagged)
    m.again = type(m.a.weight)(m.a.weight.data * 2, requires_grad=False)
    m.tags = [m.tagged.tag, m.copied.tag, isinstance(m.direct, Direct)]
    m.buffer = nn.Buffer(torch.rand(2), persistent=False)
    m.listed = nn.ParameterList([torch.rand(2), nn.Parameter(torch.rand(2))])


class Marked(torch.Tensor):
    pass


@case
def memory_taken_by_pointer(m):
    m.cpu()
    weight = m.a.weight.data
    m.marked, m.exchanged = weight[0].as_subclass(Marked), torch.from_dlpack(weight[1])
    weight.apply_(lambda x: x * 2).map_(m.b.weight.data, max)
    with torch.device("cpu"):
        m.sobol = torch.quasirandom.SobolEngine(3, scramble=True).draw(4)
        state = torch.tensor(torch.get_rng_state().tolist(), dtype=torch.uint8)
        m.drawn = torch.rand(2, generator=torch.Generator().set_state(state))


@case
def quantized_and_recurrent_values(m):
    m.rounded = torch.quantize_per_tensor(m.a.weight.data, 0.1, 0, torch.qint8).dequantize()
    m.state = nn.LSTM(6, 3)(m.a.weight.data)[0].detach().clone()

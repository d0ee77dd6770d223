"""`torch.compile(..., backend="abut")` gives eager PyTorch's results."""

import warnings

import pytest
import torch
import torch.nn.functional as F
from torch import nn

import abut
from abut.dynamo import backend


class Dense(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.norm = nn.Conv2d(3, 8, 3, padding=1), nn.BatchNorm2d(11)
        self.head, self.drop = nn.Linear(11, 5), nn.Dropout()
        self.norm.running_var.uniform_(1, 2)

    def forward(self, x):
        joined = self.norm(torch.cat([x, self.first(x).relu()], 1))
        return self.drop(self.head(joined.view(x.shape[0], 11, -1).mean(2))), joined


@pytest.fixture(autouse=True)
def runs(monkeypatch):
    """Of abut's models, during the test."""
    torch.compiler.reset()
    backend._warn.cache_clear()
    made, run = [], abut.Model.run
    monkeypatch.setattr(abut.Model, "run", lambda self, *x: (made.append(self), run(self, *x))[1])
    return made


@pytest.fixture(params=["cpu", "cuda"])
def place(request, require):
    return require(request.param)


def agree(compiled, module, x):
    with warnings.catch_warnings(action="error", category=abut.FallbackWarning), torch.no_grad():
        torch.testing.assert_close(
            compiled(x), module(x), atol=2e-3 if x.is_cuda else 1e-5, rtol=1e-4
        )


def test_precision_is_an_option(place, runs):
    module, x = Dense().eval().to(place), torch.randn(2, 3, 20, 20, device=place)
    compiled = torch.compile(module, backend="abut", options={"precision": "bfloat16"})
    with torch.no_grad():
        torch.testing.assert_close(compiled(x), module(x), atol=0.05, rtol=0.02)
    assert [model.precision for model in runs] == ["bfloat16"]
    with pytest.raises(Exception, match="expected only 'precision'"), torch.no_grad():
        torch.compile(module, backend="abut", options={"fast": True})(x)


@pytest.mark.parametrize("dynamic", [None, True])
def test_changing_shapes(dynamic, place, runs):
    module = Dense().eval().to(place)
    compiled = torch.compile(module, backend="abut", dynamic=dynamic)
    for shape in [(2, 3, 8, 9), (4, 3, 11, 6), (5, 3, 7, 12), (3, 3, 20, 5)]:
        agree(compiled, module, torch.rand(shape, device=place))
    assert len(runs) == 4 and len(set(runs)) == (1 if dynamic else 2)


def test_changed_weights_are_never_stale(place, runs):
    module, x = Dense().eval().to(place), torch.rand(1, 3, 6, 6, device=place)
    compiled, other = torch.compile(module, backend="abut"), Dense().eval().to(place)
    for change in (
        lambda: None,
        lambda: None,
        lambda: module.first.weight.data[3, 1, 1, 1].neg_(),
        lambda: module.norm.running_mean.data[-1].add_(1),
        lambda: module.load_state_dict(Dense().state_dict()),
        lambda: setattr(module.head.bias, "data", torch.rand(5, device=place)),
    ):
        change()
        agree(compiled, module, x)
    agree(torch.compile(other, backend="abut"), other, x)
    assert (len(runs), len(set(runs))) == (7, 6)


@pytest.mark.parametrize("is_float", [False, True])
@pytest.mark.parametrize("dynamic", [False, True])
def test_a_row_of_attention_that_sees_nothing(dynamic, is_float, runs):
    def attend(x):
        mask = (x[..., :1] > 0.3) & (x[..., 1:2].mT > 0)
        y = F.scaled_dot_product_attention(x, x, x, mask.float().log() if is_float else mask)
        return y, y.transpose(1, 2).reshape(1, 5, 16) + 1

    x = torch.linspace(-1, 1, 80).view(1, 5, 2, 8).clone().transpose(1, 2)
    agree(torch.compile(attend, backend="abut", dynamic=dynamic), attend, x)
    assert runs


def test_inference_mode(runs):
    module = Dense().eval()
    with torch.inference_mode():
        agree(torch.compile(module, backend="abut"), module, torch.rand(1, 3, 6, 6))
    assert runs


@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (nn.Linear(4, 4), "needs gradients"),
        (lambda x: x.mul_(2) + 1, "in place"),
        (lambda x: (x[0], x + 1), "view of an input"),
        (lambda x: x + torch.rand_like(x), "random numbers"),
        (lambda x: torch.linalg.eigvalsh(x + x.T), "cannot export"),
        (lambda x: torch.complex(x, x), "complex"),
        (lambda x: F.avg_pool2d(x[None], 2, divisor_override=3), "divisor_override"),
        (lambda x: F.interpolate(x[None, None], None, 0.6, "bicubic", antialias=True), "antialias"),
        (lambda x: F.interpolate(x[None, None], 3, None, "bilinear", True, None, True), "corners"),
    ],
)
def test_the_rest_goes_to_pytorch_with_one_warning(function, reason, runs):
    compiled = torch.compile(function, backend="abut")
    with pytest.warns(abut.FallbackWarning, match=reason) as caught:
        for _ in range(2):
            x, twin = (torch.arange(16.0).view(4, 4).clone() for _ in range(2))
            found, wanted = (
                torch.manual_seed(0) and f(y) for f, y in ((compiled, x), (function, twin))
            )
            torch.testing.assert_close((found, x), (wanted, twin))
    assert sum(one.category is abut.FallbackWarning for one in caught) == 1 and not runs


def test_a_bad_index_gets_pytorchs_error():
    compiled = torch.compile(lambda table, index: table[index] + 1, backend="abut")
    assert compiled(torch.zeros(3), torch.tensor([2])) == 1
    with pytest.raises(IndexError):
        compiled(torch.zeros(3), torch.tensor([3]))


def test_an_embedding_refuses_a_negative_index(runs):
    compiled = torch.compile(module := nn.Embedding(3, 2), backend="abut")
    agree(compiled, module, torch.tensor([2, 0]))
    assert runs
    with torch.no_grad(), pytest.raises(IndexError):
        compiled(torch.tensor([1, -1]))

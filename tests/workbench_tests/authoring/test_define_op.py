import copy
import re
import subprocess
import sys

import pytest
import torch

import workbench as wb
from workbench.errors import CheckError, InputError
from workbench.measure.tensors import tensor_leaves


def multiply(x, by):
    return x * by


@pytest.mark.slow
def test_an_op_passes_torchs_own_checks_and_compiles_whole(scale, device):
    x = torch.randn(8, 16, device=device, requires_grad=True)
    op = wb.define_op(scale, multiply, x, 3.0, backward=lambda grad, x, by: scale(grad, by))
    torch.library.opcheck(op, (x.T, 3.0))
    compiled = torch.compile(
        lambda x: op(x.T, 3.0).sin(), fullgraph=True, backend="inductor" if x.is_cuda else "aot_eager"
    )
    compiled(x).sum().backward()
    torch.testing.assert_close(x.grad, 3 * (3 * x.detach()).cos())


def test_an_op_with_two_results_and_an_index():
    def gather_and_sum(x, index):
        return x[index], x.sum(0)

    def backward(picked, total, x, index):
        return total.expand_as(x).index_add(0, index, picked)

    op = wb.define_op(
        gather_and_sum,
        gather_and_sum,
        x := torch.randn(5, 3, requires_grad=True),
        index := torch.tensor([4, 1]),
        backward=backward,
    )
    op(x, index)[0].sum().backward()
    assert x.grad[:, 0].tolist() == [0, 1, 0, 0, 1]


@pytest.mark.parametrize(
    ("fn", "backward", "message"),
    [(torch.add, None, "the result is wrong"), (multiply, lambda grad, x, by: grad + 0, "the gradient is wrong.*'x'")],
)
def test_a_wrong_op_is_not_handed_out(fn, backward, message):
    with pytest.raises(CheckError, match=message):
        wb.define_op(fn, multiply, torch.randn(9), 3.0, backward=backward)


@pytest.mark.parametrize(
    ("saved", "backward", "error", "note"),
    [
        (0, lambda grad, y, x: grad * y, CheckError, r"backward\(grad0, grad1, x\)\. If .* `saved=`"),
        (1, lambda grad, x: grad * x.exp(), TypeError, r"backward\(grad0, saved0, x\)\.$"),
    ],
)
def test_a_backward_that_disagrees_about_saved_tensors_is_told_how_it_is_called(saved, backward, error, note):
    def exp(x):
        return x.exp(), x.exp()

    with pytest.raises(error, match=note):
        wb.define_op(exp, exp, torch.randn(9), backward=backward, saved=saved)


def test_an_op_with_no_backward_says_how_to_give_one():
    op = wb.define_op(multiply, multiply, x := torch.randn(9, requires_grad=True), 3.0)
    with pytest.raises(RuntimeError, match=r"give wb\.define_op `backward=`"):
        op(x, 3.0).sum().backward()


def affine(x, weight, bias=None, *, power=1):
    return (x * weight + (0 if bias is None else bias)) ** power


def affine_backward(grad, x, weight, bias=None, *, power=1):
    inner = grad * power * affine(x, weight, bias) ** (power - 1)
    return (inner * weight, inner * x) + (() if bias is None else (inner,))  # the op sums what was broadcast


def leaves(*shapes):
    return [torch.randn(shape, requires_grad=True) for shape in shapes]


def gradients(fn, *args, **keywords):
    tensors = [value for value in (*args, *keywords.values()) if isinstance(value, torch.Tensor)]
    return torch.autograd.grad(sum(out.sin().sum() for out in tensor_leaves(fn(*args, **keywords))), tensors)


def eager(fn):
    return fn


def compiled(fn):
    torch.compiler.reset()
    return torch.compile(lambda *args, **keywords: fn(*args, **keywords), fullgraph=True, backend="aot_eager")


both_ways = pytest.mark.parametrize("run", [eager, pytest.param(compiled, marks=pytest.mark.slow)])


@both_ways
@pytest.mark.parametrize("example_has_bias", [False, True])
def test_keywords_defaults_and_optional_tensors(run, example_has_bias):
    x, weight, bias = leaves((4, 3), 3, 3)
    op = run(wb.define_op(affine, affine, x, weight, *[bias] * example_has_bias, backward=affine_backward))
    for keywords in ({}, {"bias": None}, {"bias": bias}, {"power": 3, "bias": bias}):
        expected = gradients(affine, x, weight, **keywords)
        torch.testing.assert_close(gradients(op, x, weight=weight, **keywords), expected)


def test_a_tensor_that_may_be_left_out_is_checked_without_it_too():
    def careless(x, weight, bias=None):
        return x * weight + (1 if bias is None else bias)

    with pytest.raises(CheckError, match="with bias=None, the result is wrong"):
        wb.define_op(careless, affine, *leaves(3, 3, 3))


@pytest.mark.parametrize(
    ("args", "keywords", "message"),
    [
        ([None], {}, "`weight` cannot be None"),
        ([], {}, "needs `weight`"),
        ([1], {"bais": 1}, "no parameter `bais`"),
        ([1], {"weight": 1}, "`weight` twice"),
        ([1] * 4, {}, "takes 4 arguments, but got 5"),
    ],
)
def test_a_call_that_would_hand_the_kernel_a_null_pointer_is_refused_by_name(args, keywords, message):
    op = wb.define_op(affine, affine, *leaves(3, 3))
    with pytest.raises(TypeError, match=message):
        op(torch.ones(3), *args, **keywords)


def test_none_is_allowed_where_the_reference_takes_it():
    def add(x, bias):
        return x + (0 if bias is None else bias)

    assert wb.define_op(add, add, *leaves(2, 2))(torch.ones(2), None).tolist() == [1, 1]


@both_ways
def test_dtypes_and_lists_of_ints_are_arguments(run):
    def total(x, dims, dtype):
        return x.sum(dims).to(dtype)

    op = run(wb.define_op(total, total, torch.ones(2, 3, 4), [0], dtype=torch.float32))
    result = op(torch.ones(2, 3, 4), (0, 2), dtype=torch.float16)
    assert (result.tolist(), result.dtype) == ([8, 8, 8], torch.float16)


def add_and_normalise(x, residual):
    total = x + residual
    scale = total.square().mean(-1, keepdim=True).rsqrt()
    return total * scale, total, total, scale


@both_ways
def test_saved_tensors_reach_the_backward_which_gives_one_gradient_to_two_inputs(run):
    seen = []

    def backward(d_out, d_total, total, scale, x, residual):
        seen.append(total)
        d_x = d_total + scale * (d_out - total * scale**2 * (d_out * total).mean(-1, keepdim=True))
        return d_x, d_x

    x, residual = leaves((4, 8), (4, 8))
    op = run(wb.define_op(add_and_normalise, add_and_normalise, x, residual, backward=backward, saved=2))
    out, total = op(x, residual)
    (out.sum() + total.sum()).backward()
    assert seen[-1].data_ptr() == total.data_ptr()  # a result that is saved is not copied
    assert x.grad.data_ptr() != residual.grad.data_ptr()
    for used in (0, 1):
        expected = gradients(lambda *inputs, used=used: add_and_normalise(*inputs)[used], x, residual)
        torch.testing.assert_close(gradients(lambda *inputs, used=used: op(*inputs)[used], x, residual), expected)


def test_a_wrong_saved_tensor_is_found():
    def fn(x):
        return 2 * x, x + 1

    with pytest.raises(CheckError, match=r"output\[1\]"):
        wb.define_op(fn, lambda x: (2 * x, x + 2), torch.ones(3), saved=1)


@both_ways
def test_the_backward_may_return_the_incoming_gradient_or_none(run):
    def add(x, y, frozen):
        return x + y + frozen.detach()

    op = run(wb.define_op(add, add, *(inputs := leaves(3, 3, 3)), backward=lambda grad, *_: (grad, grad, None)))
    op(*inputs).sum().backward()
    assert [0 if x.grad is None else x.grad.sum() for x in inputs] == [3, 3, 0]


def test_a_second_derivative_raises_where_it_would_be_zero():
    def square(x):
        return x * x

    op = wb.define_op(square, square, *leaves(3), backward=lambda grad, x: 2 * x.detach() * grad.detach())
    (first,) = torch.autograd.grad(op(x := leaves(3)[0]).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no autograd formula"):
        (first + x).sum().backward()


def accumulate(x, total):
    assert total.is_contiguous()
    total += x
    return 2 * total, total


@both_ways
def test_an_op_writes_in_place_also_to_a_view(run):
    op = run(wb.define_op(accumulate, accumulate, torch.randn(3), torch.randn(3), mutates=["total"]))
    matrix = torch.zeros(3, 2)
    doubled, total = op(torch.tensor([1.0, 2, 3]), matrix[:, 1])
    assert (doubled.tolist(), matrix.tolist()) == ([2, 4, 6], [[0, 1], [0, 2], [0, 3]])
    assert total.data_ptr() == matrix[:, 1].data_ptr()


def test_an_op_that_only_writes_returns_none_and_is_never_differentiated():
    def clear(x):
        x.zero_()

    op = wb.define_op(clear, clear, torch.ones(3), mutates=[0])
    assert op(x := torch.ones(3)) is None
    assert not x.any()
    with pytest.raises(RuntimeError, match="in place, so it has no gradient"):
        op(leaves(3)[0] * 2)
    with pytest.raises(CheckError, match=r"pass mutates=\[1\]"):
        wb.define_op(accumulate, lambda x, total: (2 * (x + total), x + total), torch.ones(3), torch.ones(3))


def test_a_misaligned_input_or_gradient_is_copied():
    def double(x, *_):
        assert x.data_ptr() % 16 == 0
        return 2 * x

    op = wb.define_op(double, lambda x: 2 * x, torch.randn(8), backward=double)
    (x := torch.ones(10)[2:]).requires_grad_()
    op(x).backward(torch.ones(9)[1:])
    assert x.grad.tolist() == [2] * 8


@both_ways
@pytest.mark.parametrize(
    ("autocast", "given", "wanted"),
    [
        (False, torch.float32, torch.float32),
        (True, torch.float32, torch.bfloat16),
        (True, torch.float64, torch.float64),
        (torch.float32, torch.bfloat16, torch.float32),
    ],
)
def test_an_op_follows_autocast_if_asked(run, autocast, given, wanted):
    def kernel(a, b):
        """Autocast does not reach into a kernel, as it does into torch.mm."""
        return (a[:, :, None] * b).sum(1)

    def backward(grad, a, b):
        return grad @ b.T, a.T @ grad

    op = run(wb.define_op(kernel, torch.mm, *leaves((2, 2), (2, 2)), backward=backward, autocast=autocast))
    a = torch.ones(2, 2, dtype=given, requires_grad=True)
    with torch.autocast("cpu", torch.bfloat16):
        out = op(a, a)
    out.sum().backward()
    assert (out.dtype, a.grad.dtype, a.grad.tolist()) == (wanted, given, [[4, 4], [4, 4]])
    assert op(a, a).dtype == given


def test_torch_ops_inside_an_op_that_asks_for_nothing_still_follow_autocast():
    op = wb.define_op(torch.mm, torch.mm, a := torch.ones(2, 2), a)
    with torch.autocast("cpu", torch.bfloat16):
        assert op(a, a).dtype == torch.bfloat16


def test_a_tuple_stays_a_tuple_and_a_number_of_another_type_is_refused_with_the_way_out():
    def fn(x, block=(16, 16), alpha=1, scale=None):
        return x * {(16, 16): 2}[block] * alpha

    op = wb.define_op(fn, fn, torch.ones(1))
    assert op(torch.ones(1), alpha=3).item() == 6
    for name in ("alpha", "scale"):
        with pytest.raises(TypeError, match=rf"as in {name}=1\.0"):
            op(torch.ones(1), **{name: 0.5})


def write_rows(cache, rows, index):
    cache[index] = rows


def test_an_index_is_not_optional_though_none_is_an_index_too():
    op = wb.define_op(
        write_rows, write_rows, cache := torch.zeros(4, 2), torch.ones(1, 2), torch.tensor([1]), mutates=[0]
    )
    with pytest.raises(TypeError, match="`index` cannot be None"):
        op(cache, torch.ones(1, 2), None)


@pytest.mark.slow
def test_a_write_that_inductor_would_misplace_is_refused():
    rows, index = torch.ones(2, 3), torch.tensor([0, 2])
    op = wb.define_op(write_rows, write_rows, torch.zeros(4, 3), rows, index, mutates=[0])
    with pytest.raises(RuntimeError, match="`cache` is a view whose offset depends on a dynamic size"):
        torch.compile(lambda layers: op(layers[1], rows, index), dynamic=True, fullgraph=True)(torch.zeros(2, 5, 3))


@pytest.mark.slow
def test_compiled_code_knows_a_named_op_by_a_name_that_changes_with_its_definition():
    """torch keeps compiled graphs on disk, by their text."""

    def name_in_graph(saved):
        def fn(x):
            results = x.exp(), x.sin()
            return *results, results[saved]

        op, graphs = wb.define_op(fn, fn, torch.ones(2), saved=1, name="tests_of_ops::two"), []
        torch.compile(lambda x: op(x), backend=lambda graph, _: graphs.append(graph.code) or graph)(torch.ones(2))
        return re.search(r"ops\.(\w+\.\w+)_\d+\.default", graphs[0])[1]

    assert name_in_graph(0) == name_in_graph(0) != name_in_graph(1)


def test_a_name_passes_to_a_new_definition_only_if_it_is_right_and_the_old_op_keeps_working():
    def define(by, claimed):
        functions = (lambda x: by * x), (lambda x: claimed * x)
        return wb.define_op(*functions, x, name="tests_of_ops::scale", backward=lambda grad, x: by * grad)

    x = torch.ones(1, requires_grad=True)
    first, second = define(2, 2), define(3, 3)
    with pytest.raises(CheckError):
        define(4, 5)
    assert [op(x).item() for op in (first, second, torch.ops.tests_of_ops.scale)] == [2, 3, 3]
    assert [torch.autograd.grad(op(x), x)[0].item() for op in (first, second)] == [2, 3]
    assert copy.deepcopy(second) is second


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"name": "aten::add"}, "another op's name"),
        ({"name": "my op"}, "letters, digits"),
        ({"mutates": ["y"]}, "tensors: x"),
        ({"mutates": [0], "backward": multiply}, "no backward"),
        ({"saved": 1}, "returns 1 in all"),
        ({"autocast": "bf16"}, "give True"),
        ({"bakward": multiply}, "`bakward` is no option"),
    ],
)
def test_bad_options_are_refused_by_name(options, message):
    with pytest.raises(InputError, match=message):
        wb.define_op(multiply, multiply, torch.ones(3), 2.0, **options)


NAMED_OP = """
import torch, workbench as wb
def scale(x, bias=None, by=2.0):
    return by * x + (0 if bias is None else bias)
op = wb.define_op(scale, scale, torch.ones(3), name="exported_tests::scale")
"""


@pytest.mark.slow
def test_a_torch_export_loads_in_a_process_that_has_imported_the_op(tmp_path):
    exec(NAMED_OP, namespace := {})

    class Model(torch.nn.Module):
        def forward(self, x):
            return namespace["op"](x, by=3.0) + 1

    shapes = ({0: torch.export.Dim.DYNAMIC},)
    torch.export.save(torch.export.export(Model(), (torch.ones(4),), dynamic_shapes=shapes), tmp_path / "model.pt2")
    code = f"{NAMED_OP}print(torch.export.load({str(tmp_path / 'model.pt2')!r}).module()(torch.ones(2)).tolist())"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "[4.0, 4.0]"

import inspect
import runpy
from functools import partial

import pytest
import torch
import transformers
from IPython import InteractiveShell
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention as sdpa
from torch.utils.checkpoint import checkpoint

import workbench as wb
from workbench import shipped
from workbench.errors import InputError
from workbench.measure.timers import timer_for
from workbench.memory.fitting.call_plan import plan_call
from workbench.memory.planning.pipeline import PipelinePlanner, card_for
from workbench.patches.diffusers import tiny_models

MIB, GIB = 2**20, 2**30


def meta(*shape, dtype=torch.bfloat16, **options):
    return torch.empty(shape, dtype=dtype, device="meta", **options)


def mlp(device="meta"):
    with torch.device(device):
        return nn.Sequential(nn.Linear(256, 1024), nn.GELU(), nn.Linear(1024, 256))


def test_the_peak_is_of_what_is_live_at_once_and_rows_name_its_lines():
    def fn(x):
        kept = x + 1
        (x * 2).sum()
        return kept.repeat(3)

    profile = wb.memory.profile(fn, meta(16 * MIB, dtype=torch.uint8))
    first = inspect.getsourcelines(fn)[1]
    assert profile.allocated == 64 * MIB
    assert profile.expected == (16 + 16 + 48 + 2) * MIB  # the freed product is too small for the result
    assert [(row.line, row.nbytes) for row in profile.rows] == [
        (f"test_profile.py:{first + 3}", 48 * MIB),
        (f"test_profile.py:{first + 1}", 16 * MIB),
    ]


@torch.no_grad()
def test_rows_name_modules_and_can_be_grouped():
    profile = wb.memory.profile(mlp(), meta(4096, 256, dtype=torch.float32))
    assert {row.module: row.nbytes for row in profile.rows} == {"Sequential.0": 16 * MIB, "Sequential.1": 16 * MIB}
    assert [(row.count, row.nbytes) for row in profile.by("line").rows] == [(2, 32 * MIB)]
    assert "32.0 MiB allocated" in str(profile)
    assert "Simulated" in str(profile)
    assert "32.0 MiB allocated" in profile.plot().alt
    with pytest.raises(InputError, match="cannot group by 'op'"):
        profile.by("op")


@pytest.mark.parametrize("checkpointed", [False, True])
def test_a_training_step_on_meta_tensors_peaks_as_the_cpus_allocator_does(checkpointed):
    def step(device):
        layers, x = [mlp(device) for _ in range(4)], torch.ones(2048, 256, device=device)

        def run():
            y = x
            for layer in layers:
                y = y + (checkpoint(layer, y, use_reentrant=False) if checkpointed else layer(y))
            y.sum().backward()

        return run

    measured = timer_for(torch.device("cpu")).peak_bytes(partial(step, "cpu"))
    assert wb.memory.profile(step("meta")).allocated == pytest.approx(measured, rel=0.05)
    assert wb.memory.profile(step("cpu")).allocated == pytest.approx(measured, rel=0.05)


def test_a_gradient_has_the_line_of_its_forward_op():
    x = meta(MIB, requires_grad=True)
    line = inspect.currentframe().f_lineno + 1
    loss = lambda: x.sin().sum().backward()  # noqa: E731
    assert f"backward of test_profile.py:{line}" in [row.line for row in wb.memory.profile(loss).rows]


def test_freeing_an_older_tensor_makes_room():
    held = [meta(32 * MIB)]

    def replace():
        held[0] = held[0] + 1
        held[0] = held[0] + 1

    profile = wb.memory.profile(replace)
    assert (profile.allocated, profile.expected) == (64 * MIB, 64 * MIB)


def test_attention_has_scores_only_without_a_fused_kernel():
    q = meta(1, 30, 4224, 128)
    assert wb.memory.profile(sdpa, q, q, q).allocated == pytest.approx(q.nbytes, rel=0.05)
    with sdpa_kernel(SDPBackend.MATH):
        # Both were measured on an H100, and are in the README.
        assert wb.memory.profile(sdpa, q, q, q).allocated == pytest.approx(4842 * MIB, rel=0.01)
        with wb.attention.guard("512MiB"):
            assert 448 * MIB <= wb.memory.profile(sdpa, q, q, q).allocated <= 512 * MIB + q.nbytes


@pytest.mark.parametrize("reentrant", [False, True])
def test_torchs_attention_layer_is_fused_when_a_checkpoint_recomputes_it(reentrant):
    layer = nn.TransformerEncoderLayer(128, 2, 128, batch_first=True, device="meta", dtype=torch.bfloat16)
    x = meta(1, 8192, 128, requires_grad=True)
    profile = wb.memory.profile(lambda: checkpoint(layer, x, use_reentrant=reentrant).sum().backward())
    assert profile.allocated < 8192**2


@pytest.mark.parametrize("device", ["cuda", "cpu"])
def test_autocast_applies_to_meta_tensors(device):
    model, x = mlp(), meta(4096, 256, dtype=torch.float32)

    @torch.no_grad()
    def run():
        with torch.autocast(device, torch.bfloat16):
            assert model(x).dtype == torch.bfloat16
            assert nn.functional.layer_norm(x[:1].bfloat16(), [256]).dtype == torch.float32

    assert wb.memory.profile(run).rows[0].largest == "4096×1024 bfloat16"


@torch.no_grad()
@pytest.mark.parametrize(("layout", "workspaces"), [(torch.contiguous_format, 1), (torch.channels_last, 0)])
def test_cudnn_converts_a_channels_first_convolution(layout, workspaces):
    layer = nn.Conv2d(64, 64, 3, padding=1, device="meta", dtype=torch.bfloat16)
    profile = wb.memory.profile(layer, meta(1, 64, 512, 512, memory_format=layout))
    assert profile.allocated == pytest.approx((32 + 64 * workspaces) * MIB, rel=0.03)


@torch.no_grad()
def test_a_language_model_reads_its_real_mask():
    config = transformers.LlamaConfig(hidden_size=64, intermediate_size=64, num_attention_heads=2, num_hidden_layers=2)
    with torch.device("meta"):
        model = transformers.LlamaForCausalLM(config)
    ids = torch.ones(1, 1000, dtype=torch.long)
    logits, *_ = wb.memory.profile(model, ids, attention_mask=ids).rows
    assert (logits.module, logits.nbytes) == ("LlamaForCausalLM.lm_head", 1000 * 32000 * 4)


def test_small_tensors_keep_their_values_through_views_and_writes():
    def fn():
        mask = torch.arange(10, device="meta") < torch.tensor([[4], [7]], device="meta")
        mask[1, 8:] = True
        assert mask.sum(1).tolist() == [4, 9]
        return meta(2, 10, MIB)[mask]

    assert any(row.largest == f"13×{MIB} bfloat16" for row in wb.memory.profile(fn).rows)


@pytest.mark.parametrize("read", [lambda x: x.sum().item(), torch.nonzero, lambda x: x.long().tolist()])
def test_a_value_that_is_unknown_is_named(read):
    with pytest.raises(InputError, match=r"at test_profile.py:\d+ depends on values"):
        wb.memory.profile(lambda x: read(x), meta(10))


def test_what_cannot_be_called_is_refused():
    with pytest.raises(InputError, match="not a Tensor"):
        wb.memory.profile(meta(1))


@torch.no_grad()
@pytest.mark.parametrize("name", tiny_models.EXAMPLES)
def test_each_patched_transformer_can_be_profiled_on_meta_weights(name):
    model, inputs = tiny_models.example(name)
    wb.patch(model.to("meta"))
    on_meta = torch.utils._pytree.tree_map_only(
        torch.Tensor, lambda x: x.to("meta") if x.is_floating_point() else x, inputs
    )
    assert wb.memory.profile(model, **on_meta).allocated > 0


@pytest.mark.slow
@torch.no_grad()
def test_a_video_transformers_peak_is_what_an_h100_measured():
    model = PipelinePlanner("wan-14b").models["transformer"]
    wb.patch(model).undo()
    profile = wb.memory.profile(model, meta(1, 16, 21, 90, 160), meta(1), meta(1, 512, 4096))
    assert profile.allocated == pytest.approx(8.0 * GIB, rel=0.02)


@pytest.mark.slow
@torch.no_grad()
def test_that_transformer_is_planned_within_less_than_its_stock_activations():
    model = PipelinePlanner("wan-14b").models["transformer"]
    wb.patch(model).undo()
    model.blocks = model.blocks[:3]
    inputs = meta(1, 16, 21, 90, 160), meta(1), meta(1, 512, 4096)
    plan = plan_call(model, model, (inputs, {}), 8 * GIB, card_for("h100").roofs)
    assert plan.fits(8 * GIB)
    assert plan.chunking.chunks > 1


def test_a_line_in_a_notebook_is_named_by_its_cell(tmp_path, monkeypatch):
    monkeypatch.setenv("IPYTHONDIR", str(tmp_path))
    shell = InteractiveShell(user_ns={"wb": wb, "x": meta(8)})
    rows = shell.run_cell("y = 1\nwb.memory.profile(lambda: x + x).rows", store_history=True).result
    assert rows[0].line == "In[1]:2"


@pytest.mark.gpu
@torch.no_grad()
def test_on_a_card_the_peaks_are_measured_and_the_simulation_agrees():
    model, x = mlp("cuda"), torch.ones(16384, 256, device="cuda")
    model(x)
    measured, simulated = wb.memory.profile(model, x), wb.memory.profile(mlp(), x.to("meta"))
    assert "Measured on" in measured.source
    assert simulated.allocated == pytest.approx(measured.allocated, rel=0.05)
    assert simulated.expected == pytest.approx(measured.expected, rel=0.1)


def test_meta_inputs_leave_a_real_model_as_it_was():
    class Caches(nn.BatchNorm1d):
        def forward(self, x):
            self.ones = getattr(self, "ones", torch.ones_like(x))
            return super().forward(x + self.ones)

    model, x = Caches(8), meta(4, 8, dtype=torch.float32)
    assert wb.memory.profile(lambda: model(x).sum().backward()).allocated > 0
    assert (model.num_batches_tracked, model.weight.grad) == (0, None)
    assert not model(torch.randn(4, 8)).is_meta


@pytest.mark.slow
@pytest.mark.parametrize("title", ["sd3, 1024×1024", "Llama's prefill of 2048 tokens"])
def test_simulated_peaks_are_near_those_recorded_on_an_h100(title):
    peaks = runpy.run_path(shipped.ROOT / "benchmarks" / "memory_peaks.py")
    model, inputs, run = dict(peaks["cases"]())[title]()
    simulated, (allocated, expected) = wb.memory.profile(run, model, inputs), peaks["RECORDED"][title]
    assert simulated.allocated == pytest.approx(allocated, rel=0.05)
    assert simulated.expected == pytest.approx(expected, rel=0.1)

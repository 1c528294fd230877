import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from jit_kernels.families.overlap import overlaps, overlaps_itself

MEMORY = torch.arange(512)
axes = st.lists(st.tuples(st.integers(0, 4), st.integers(0, 24)), max_size=4)
views = st.builds(
    lambda axes, offset: MEMORY.as_strided([size for size, _ in axes], [stride for _, stride in axes], offset),
    axes,
    st.integers(0, 40),
)


def addresses(view):
    return view.flatten().tolist()


@settings(max_examples=500, derandomize=True, deadline=None)
@given(views, views)
def test_agrees_with_listing_every_address(first, second):
    assert overlaps(first, second) == bool(set(addresses(first)) & set(addresses(second)))
    assert overlaps_itself(first) == (len(set(addresses(first))) < first.numel())


def test_long_slices_of_one_projection_are_told_apart():
    packed = torch.empty(2, 20000, 40, 8, dtype=torch.int8)
    q, k, _ = (part.transpose(1, 2) for part in packed.split([32, 4, 4], 2))
    assert not overlaps(q, k[:, :, 100:])
    assert overlaps(q, packed[1, -1, 31:].view(torch.int32))
    assert not overlaps_itself(q)


def test_two_tensors_on_one_array_overlap():
    array = torch.zeros(8).numpy()
    assert overlaps(torch.from_numpy(array), torch.from_numpy(array[4:]))

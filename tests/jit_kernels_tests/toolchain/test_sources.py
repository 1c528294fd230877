import pytest

from jit_kernels.toolchain import sources
from jit_kernels.toolchain.declarations import Declaration, find_kernels
from jit_kernels.toolchain.diagnostics import explain
from jit_kernels.toolchain.sources import snapshot

TEXT = "// µs\n__global__ void k() {}\n"
GLOBAL = "__attribute__((global))"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "cp1252"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_source_reads_the_same_however_it_was_saved(tmp_path, encoding, newline):
    path = tmp_path / "k.cu"
    path.write_text(TEXT, encoding, newline=newline)
    assert snapshot(path)[0].text.replace("\ufffd", "µ") == TEXT


def test_headers_that_include_each_other_are_taken_once(write):
    write("a.h", '#include "sub/a.h"')
    write("sub/a.h", '#include "../a.h"\n#include "portable.h"')
    found = snapshot(write("k.cu", '#include "a.h"\n#include "elsewhere.h"'))
    assert [source.origin.name for source in found] == ["k.cu", "a.h", "a.h", "portable.h"]
    assert found[0].text == f'#include "{found[1].name}"\n#include "elsewhere.h"'
    assert len({source.name for source in found}) == 4


def test_what_is_no_source_is_refused(write, tmp_path, monkeypatch):
    with pytest.raises(FileNotFoundError, match=r"gone\.cu is not a file"):
        snapshot(tmp_path / "gone.cu")
    with pytest.raises(ValueError, match="not a text file"):
        snapshot(write("k.so", "\x7fELF\0"))
    with pytest.raises(ValueError, match="larger than 16 MiB"):
        snapshot(write("k.cu", " " * (17 << 20)))
    monkeypatch.setattr(sources, "MAX_FILES", 1)
    with pytest.raises(ValueError, match="more than 1 files"):
        snapshot(write("k.cu", '#include "pack.h"'))


def test_kernels_are_found_in_any_spelling():
    code = f"""
    const char* text = "{GLOBAL} void in_a_string() {{"; char brace = '{{';
    {GLOBAL} void only_declared(int);
    extern "C" {{ {GLOBAL} void plain(const float* __restrict__ a, unsigned int, int b[3]) {{ {{}} }} }}
    namespace a {{ namespace {{ namespace b::c {{
    # 7 "file.cu"
    static void {GLOBAL} __attribute__((launch_bounds((1 << 8), 2))) nested(void) {{}}
    }} }} }}
    template <class T, int N = (1 > 0)> {GLOBAL} void generic(Pack<T, N>* p, T scale) {{}}
    template <> {GLOBAL} void generic<int, 1>(Pack<int, 1>* p, int scale) {{}}
    __declspec(__global__) void on_windows(int n) {{}}
    """
    assert find_kernels(code) == [
        Declaration("plain", ("a", "", "b"), template=False),
        Declaration("a::b::c::nested", (), template=False),
        Declaration("generic", ("p", "scale"), template=True),
        Declaration("on_windows", ("n",), template=False),
    ]


@pytest.mark.parametrize(
    "style",
    [
        "{}(2): error: oops",
        "{}:2:7: error: oops",
        "{}(2): error C2065: oops",
        "{}(2,7): fatal error C1083: oops",
    ],
)
def test_the_errors_of_each_compiler_are_understood(write, style):
    path = write("k (1).cu", "first\nsecond")
    error = explain(f"noise\n{style.format(path)}\nnoise", snapshot(path), "cc")
    assert str(error) == f"cc could not build {path}:\n{path}:2: oops\n    second"

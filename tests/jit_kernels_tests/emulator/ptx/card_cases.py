"""More forms, whose only judge is the record of a GPU: what a warp does together, memory, and rarer modifiers."""

from itertools import product

from .cases import MODES, Case


def case(instruction, kinds, assembly=""):
    return Case(instruction, tuple(kinds.split()), None, assembly and f"{{ {assembly} }}")


def same_type(instruction, count):
    return case(instruction, " ".join([instruction.rpartition(".")[2]] * (1 + count)))


def predicate(instruction, kinds, operands):
    """The result holds `p` and `q`. Odd lanes have `c` set."""
    steps = ".reg .pred p, q, c; .reg .b32 t; mov.u32 t, %%laneid; and.b32 t, t, 1; setp.ne.u32 c, t, 0;"
    steps += f" mov.pred q, c; INSTRUCTION {operands}; selp.b32 t, 2, 0, q; selp.b32 %0, 1, 0, p; or.b32 %0, %0, t;"
    return case(instruction, f"u32 {kinds}", steps)


def arithmetic():
    for name, count in {"add": 2, "sub": 2, "mul": 2, "fma": 3}.items():
        for variant in ("rz.ftz.f32", "rp.ftz.f32", "rn.ftz.sat.f32", "rn.f16x2", "rn.ftz.f16x2", "rn.sat.f16"):
            yield same_type(f"{name}.{variant}", count)
    for instruction in ("mad.rn.f32", "mad.rm.f64", "fma.rn.relu.f16x2", "fma.rn.relu.bf16x2", "mad.hi.sat.s32"):
        yield same_type(instruction, 3)
    yield same_type("mad24.hi.sat.s32", 3)
    for instruction in ("div.rn.ftz.f32", "div.approx.f32", "copysign.f64", "min.ftz.f32", "max.ftz.NaN.f16"):
        yield same_type(instruction, 2)
    for instruction in ("rcp.rn.ftz.f32", "sqrt.rn.ftz.f32", "neg.ftz.f32", "abs.ftz.f16", "sqrt.approx.f32"):
        yield same_type(instruction, 1)
    for instruction in ("ex2.approx.ftz.f32", "ex2.approx.f16x2", "tanh.approx.f16", "rsqrt.approx.f64"):
        yield same_type(instruction, 1)
    for name in ("sin", "cos"):  # they are accurate only near zero
        yield case(f"{name}.approx.f32", "f32 f32", "cvt.sat.f32.f32 %0, %1; INSTRUCTION %0, %0;")
    yield from (case(f"szext.{name}.u32", "u32 u32 u32") for name in ("wrap", "clamp"))
    yield case("bfind.shiftamt.s64", "u32 s64")
    yield from (case(f"slct{flush}.b32.f32", "b32 b32 b32 f32") for flush in ("", ".ftz"))
    yield case("selp.b64", "b64 b64 b64 u32", ".reg .pred p; setp.lt.u32 p, %3, 64; INSTRUCTION %0, %1, %2, p;")
    yield case("mov.b64", "b64 b16 b16 b16 b16", "INSTRUCTION %0, {%1, %2, %3, %4};")
    yield case("mov.b32", "b16 b32", ".reg .b16 low; INSTRUCTION {low, %0}, %1;")


def comparisons():
    for name in ("lo", "ls", "hi", "hs"):
        yield predicate(f"setp.{name}.u64", "u64 u64", "p, %1, %2")
    for name, kind in product(("num", "nan", "ltu", "ge"), ("f64", "ftz.f32", "f16x2")):
        yield predicate(f"setp.{name}.{kind}", f"{kind.removeprefix('ftz.')} " * 2, "p|q, %1, %2")
    for name in ("and", "or", "xor"):
        yield predicate(f"setp.lt.{name}.f32", "f32 f32", "p|q, %1, %2, !c")
    for name, kind in product(("infinite", "number", "normal", "subnormal"), ("f32", "f64")):
        if (name, kind) != ("subnormal", "f32"):
            yield predicate(f"testp.{name}.{kind}", kind, "p, %1")
    for to, kind in (("f32", "f32"), ("s32", "f64"), ("u32", "s16"), ("f16", "f16")):
        # Doubled, since in this kernel ptxas 13.0 turns a 1.0 that is only stored into the integer 1.
        steps = f"INSTRUCTION %0, %1, %2; add.{to} %0, %0, %0;"
        yield case(f"set.gt.{to}.{kind}", f"{to} {kind} {kind}", steps)


def conversions():
    names = [f"{mode}i.{kinds}" for mode, kinds in product(MODES, ("u64.f32", "s64.f64", "u32.f64", "f16.f16"))]
    names += ["rzi.s16.f64", "rni.u16.f16", "rzi.s64.f16", "rmi.ftz.s32.f32", "rpi.ftz.f32.f32", "rn.ftz.f32.f64"]
    names += ["ftz.f64.f32", "f64.f16", "f32.bf16", "sat.f64.f64", "rn.sat.f16.f32", "rn.f64.u64", "rn.f16.u64"]
    names += ["rz.f16x2.f32", "rn.relu.bf16x2.f32", "rn.satfinite.f16.f32", "rn.satfinite.relu.e4m3x2.f32"]
    for name in names:
        *_, to, source = name.split(".")
        yield case(f"cvt.{name}", f"{to} {source} {source if to.endswith('x2') else ''}")


def warp():
    for mode, segment in product(("up", "down", "bfly", "idx"), (0, 0x1F, 0x1800, 0x181F)):
        steps = f".reg .pred p; INSTRUCTION %0|p, %1, %2, {segment}, -1; @!p not.b32 %0, %0;"
        yield case(f"shfl.sync.{mode}.b32", "b32 b32 b32", steps)
    often = ".reg .pred p; setp.ne.u32 p, %1, 33;"
    yield case("vote.sync.ballot.b32", "b32 b32", f"{often} INSTRUCTION %0, p, -1;")
    for name, argument in product(("all", "any", "uni"), ("p", "!p")):
        yield case(f"vote.sync.{name}.pred", "b32 b32", f"{often} INSTRUCTION p, {argument}, -1; selp.b32 %0, 1, 0, p;")
    yield case("activemask.b32", "b32", "INSTRUCTION %0;")
    for name, kind in product(("any", "all"), ("b32", "b64")):
        yield case(f"match.{name}.sync.{kind}", f"b32 {kind}", "INSTRUCTION %0, %1, -1;")
    for name in ("add.u32", "min.s32", "min.u32", "max.s32", "max.u32", "and.b32", "or.b32", "xor.b32"):
        yield case(f"redux.sync.{name}", "b32 b32", "INSTRUCTION %0, %1, -1;")
    yield case("bar.red.popc.u32", "b32 b32", f"{often} INSTRUCTION %0, 0, p;")
    for name in ("and", "or"):
        yield case(f"bar.red.{name}.pred", "b32 b32", f"{often} INSTRUCTION p, 0, p; selp.b32 %0, 1, 0, p;")
    yield case("movmatrix.sync.aligned.m8n8.trans.b16", "b32 b32", "INSTRUCTION %0, %1;")


def registers(name, count):
    return f"{{{', '.join(f'{name}{index}' for index in range(count))}}}"


def folded(count):
    """One result from `d0` onwards, in which their order counts."""
    return "mov.b32 %0, 0; " + " ".join(f"mad.lo.s32 %0, %0, 1000003, d{index};" for index in range(count))


def matrices():
    for count, transposed in product((1, 2, 4), ("", ".trans")):
        steps = ".reg .b32 d<4>; st.shared.v4.b32 [SHARED], {%1, %2, %3, %4}; bar.warp.sync -1;"
        steps += f" INSTRUCTION {registers('d', count)}, [SHARED]; {folded(count)}"
        yield case(f"ldmatrix.sync.aligned.m8n8.x{count}{transposed}.shared.b16", "b32 b32 b32 b32 b32", steps)
    # Masks that leave floats of a few bits, whose sums are exact in any order.
    few_bits = {"f16": (0x86008600, 0x38003800), "bf16": (0x80C080C0, 0x3F003F00), "tf32": (0x80C00000, 0x3F000000)}
    few_bits |= {"f32": few_bits["tf32"]} | dict.fromkeys(("s8", "u8", "s32"), (0xFFFFFFFF, 0))
    for shape, kinds, counts in (
        *(("m16n8k16", kinds, (4, 2, 4)) for kinds in ("f32.f16.f16.f32", "f32.bf16.bf16.f32")),
        *(("m16n8k8", kinds, (2, 1, 4)) for kinds in ("f32.f16.f16.f32", "f32.bf16.bf16.f32")),
        ("m16n8k16", "f16.f16.f16.f16", (4, 2, 2)),
        ("m16n8k8", "f32.tf32.tf32.f32", (4, 2, 4)),
        ("m16n8k4", "f32.tf32.tf32.f32", (2, 1, 4)),
        ("m8n8k16", "s32.s8.s8.s32", (1, 1, 2)),
        ("m16n8k16", "s32.u8.s8.s32", (2, 1, 4)),
        ("m16n8k32", "satfinite.s32.s8.u8.s32", (4, 2, 4)),
    ):
        steps = ".reg .b32 a<4>, b<4>, d<4>;"
        for operand, (name, kind, count) in enumerate(zip("abd", kinds.split(".")[-3:], counts, strict=True), 1):
            for index in range(count):
                steps += f" shf.l.wrap.b32 {name}{index}, %{operand}, %{operand}, {5 * index};"
                steps += f" lop3.b32 {name}{index}, {name}{index}, {few_bits[kind][0]}, {few_bits[kind][1]}, 0xEA;"
        a, b, d = map(registers, "abd", counts)
        steps += f" INSTRUCTION {d}, {a}, {b}, {d}; {folded(counts[2])}"
        yield case(f"mma.sync.aligned.{shape}.row.col.{kinds}", "b32 b32 b32 b32", steps)


def memory():
    updates = [f"{name}.{kind}" for name, kind in product(("min", "max"), ("u32", "s32", "u64", "s64"))]
    updates += [f"{name}.{kind}" for name, kind in product(("and", "or", "xor", "exch", "cas"), ("b32", "b64"))]
    updates += ["inc.u32", "dec.u32", "add.u32", "add.u64", "add.f32", "add.f64", "add.noftz.f16", "add.noftz.f16x2"]
    for space in ("global", "shared"):
        at = f"[{space.upper()}]"
        for update in updates:
            kind = update.rpartition(".")[2]
            bits, terms = "b" + {"f16": "16", "f16x2": "32"}.get(kind, kind[1:]), 1 + update.startswith("cas")
            operands = ", ".join(f"%{2 + index}" for index in range(terms))
            steps = f".reg .{bits} old; st.{space}.{bits} {at}, %1; INSTRUCTION old, {at}, {operands};"
            yield case(f"atom.{space}.{update}", f"{kind} " * (2 + terms), f"{steps} ld.{space}.{bits} %0, {at};")
        steps = f"st.{space}.b32 {at}, %1; INSTRUCTION {at}, %2; ld.{space}.b32 %0, {at};"
        yield case(f"red.{space}.add.f32", "f32 f32 f32", steps)
        for kind in ("s8", "u8", "s16", "u16", "s32"):
            yield case(f"ld.{space}.{kind}", "b64 b64", f"st.{space}.b64 {at}, %1; INSTRUCTION %0, {at};")
    steps = ".reg .b64 at; .reg .b32 lane; mov.u32 lane, %%laneid; mad.wide.s32 at, lane, -32, GLOBAL;"
    yield case("ldu.global.b64", "b64 b64", f"{steps} INSTRUCTION %0, [at];")  # the first lane's operand
    steps = ".reg .b32 size; and.b32 size, %2, 7; INSTRUCTION [SHARED], [GLOBAL], 8, size; cp.async.wait_all;"
    yield case("cp.async.ca.shared.global", "b64 b64 b32", f"{steps} ld.shared.b64 %0, [SHARED];")
    steps = ".reg .b64 at; .reg .pred p; cvt.u64.u32 at, SHARED; INSTRUCTION at, at; isspacep.shared p, at;"
    yield case("cvta.shared.u64", "b32 b32", f"{steps} mov.b32 %0, 0; st.shared.b32 [SHARED], %1; @p ld.b32 %0, [at];")


CARD_CASES = [*arithmetic(), *comparisons(), *conversions(), *warp(), *matrices(), *memory()]

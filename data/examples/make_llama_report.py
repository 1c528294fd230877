"""Writes llama_report.json: one layer of a decode step, in the format of AMD's fork of llama.cpp.

It is made by us, from that format's source. No real report was published, and its times are invented.
"""

import json
import math
from itertools import count
from pathlib import Path
from typing import Any

BYTES = {"f32": 4, "f16": 2, "i32": 4, "i64": 8, "q4_K": 144 / 256, "q6_K": 210 / 256}
WIDTH, KV, EXPERTS, TOP, INNER, CONTEXT = 2048, 256, 64, 4, 768, 4096
Tensor = dict[str, Any]
ids, rows = count(1000), []


def tensor(kind: str, *ne: int, view_of: Tensor | None = None) -> Tensor:
    own = next(ids)
    storage = view_of["storage"] if view_of else own
    return {
        "type": kind,
        "ne": [*ne, 1, 1, 1][:4],
        "bytes": int(math.prod(ne) * BYTES[kind]),
        "id": own,
        "storage": storage,
    }


def node(op: str, result: Tensor, *sources: Tensor) -> dict[str, Any]:
    fields = {
        "src_ne": "ne",
        "src_types": "type",
        "src_bytes": "bytes",
        "src_tensor_ids": "id",
        "src_storage_ids": "storage",
    }
    found = {"ggml_op": op, "dtype": result["type"], "quant": sources[0]["type"], "ne": result["ne"]}
    found |= {"dst_bytes": result["bytes"], "dst_storage_id": result["storage"], "op_params": [0] * 16}
    found |= {name: [source[key] for source in sources] for name, key in fields.items()}
    found |= dict.fromkeys(("M", "N", "K", "n_experts", "top_k"), 0)
    if op.startswith("MUL_MAT"):
        found |= {"K": sources[0]["ne"][0], "N": sources[0]["ne"][1], "M": 1}
    return found | ({"n_experts": EXPERTS, "top_k": TOP} if op == "MUL_MAT_ID" else {})


def launch(time_us: float, *nodes: dict[str, Any]) -> None:
    made = {one["dst_storage_id"] for one in nodes[:-1]}
    row = nodes[0] | {"bytes": nodes[0]["dst_bytes"] + sum(nodes[0]["src_bytes"]), "invocation": len(rows) + 1}
    row |= {"name": "node-0", "out_storage_id": nodes[-1]["dst_storage_id"], "experts_used": row["top_k"]}
    row["in_storage_ids"] = [storage for one in nodes for storage in one["src_storage_ids"] if storage not in made]
    row["kernels"] = [{"name": f"{nodes[0]['ggml_op'].lower()}_kernel", "gpu_time_us": time_us}]
    rows.append(row | ({"fused_ops": list(nodes)} if len(nodes) > 1 else {}))


def step(time_us: float, op: str, ne: tuple[int, ...], *sources: Tensor) -> Tensor:
    launch(time_us, node(op, result := tensor("f32", *ne), *sources))
    return result


x = step(3.1, "GET_ROWS", (WIDTH,), tensor("q6_K", WIDTH, 32000), tensor("i32", 1))
normed, scaled = tensor("f32", WIDTH), tensor("f32", WIDTH)
launch(2.4, node("RMS_NORM", normed, x), node("MUL", scaled, normed, tensor("f32", WIDTH)))
q, k, v = (step(3 + n / 170, "MUL_MAT", (n,), tensor("q4_K", WIDTH, n), scaled) for n in (WIDTH, KV, KV))
q = step(2.0, "ROPE", (128, 16), tensor("f32", 128, 16, view_of=q), tensor("i32", 1))
caches = [tensor("f16", KV, CONTEXT) for _ in "kv"]
for new, cache in zip((k, v), caches, strict=True):
    launch(1.9, node("SET_ROWS", tensor("f16", KV, CONTEXT, view_of=cache), new, tensor("i64", 1), cache))
seen = (tensor("f16", 128, 2048, 2, view_of=cache) for cache in caches)
mixed = step(16.5, "FLASH_ATTN_EXT", (128, 16), tensor("f32", 128, 1, 16, view_of=q), *seen)
out = step(15.2, "MUL_MAT", (WIDTH,), tensor("q4_K", WIDTH, WIDTH), tensor("f32", WIDTH, view_of=mixed))
x = step(1.8, "ADD", (WIDTH,), out, x)
chosen = tensor("i32", TOP)
gate, up = (step(19.4, "MUL_MAT_ID", (INNER, TOP), tensor("q4_K", WIDTH, INNER, EXPERTS), x, chosen) for _ in "gu")
hidden = step(1.7, "MUL", (INNER, TOP), step(1.7, "SILU", (INNER, TOP), gate), up)
down = step(27.0, "MUL_MAT_ID", (WIDTH, TOP), tensor("q6_K", INNER, WIDTH, EXPERTS), hidden, chosen)
state = tensor("f32", WIDTH, TOP)
launch(1.9, node("CPY", tensor("f32", WIDTH, TOP, view_of=state), down, state))

head = {"note": "Made by Kernel Workbench as an example. Its times are invented.", "device": "gfx1151"}
head["total_gpu_time_us"] = round(sum(row["kernels"][0]["gpu_time_us"] for row in rows), 3)
text = json.dumps(head)[:-1] + ', "rows": [\n' + ",\n".join(map(json.dumps, rows)) + "\n]}\n"
Path(__file__).with_name("llama_report.json").write_text(text)

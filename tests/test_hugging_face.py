"""Agreement with something that nobody here wrote: `DeepseekV4Compressor` from transformers, as a backend."""

import numpy as np
import pytest
from support.helpers import named

import compressor_ref as cr
from compressor_ref.backend import call_backend

torch = pytest.importorskip("torch")
transformers = pytest.importorskip("transformers")
model = pytest.importorskip("transformers.models.deepseek_v4.modeling_deepseek_v4")

SHAPES = {"c4a": {"cmp_ratio": 4, "coff": 2}, "c128a": {"cmp_ratio": 128, "coff": 1}}
YARN = {"rope_type": "yarn", "factor": 16.0, "original_max_position_embeddings": 65536, "attention_factor": 1.0}
CHUNKS = {"c4a": [7, 1, 1, 10, 5], "c128a": [100, 27, 1, 130, 126]}


class HuggingFace:
    """Keeps its own cache from call to call. Each call is BSH, with all tokens used and one start for the batch."""

    def __init__(self, precision, yarn=True):
        self.precision, self.yarn, self.module = precision, yarn, None

    def tensor(self, array):
        return torch.from_numpy(array.astype(np.float32)).to(self.precision)

    def build(self, wkv, wgate, ape, coff, norm_weight):
        kind = "compressed_sparse_attention" if coff == 2 else "heavily_compressed_attention"
        config = transformers.DeepseekV4Config(hidden_size=wkv.shape[1], num_hidden_layers=1, layer_types=[kind])
        if self.yarn:  # as the released model is configured; the class's default has none
            config.rope_parameters["compress"] |= YARN
        self.module, self.cache = model.DeepseekV4Compressor(config, 0), transformers.DynamicCache(config=config)
        self.module.indexer = None  # it selects among the rows, and does not change them
        self.module.kv_proj.weight.data, self.module.gate_proj.weight.data = self.tensor(wkv), self.tensor(wgate)
        self.module.position_bias.data = torch.from_numpy(ape)
        if norm_weight is not None:
            self.module.kv_norm.weight.data = torch.from_numpy(norm_weight)
        self.module.kv_norm.register_forward_pre_hook(lambda _, inputs: setattr(self, "pooled", inputs[0]))

    @torch.no_grad()
    def __call__(self, x, wkv, wgate, ape, start_pos, cmp_ratio, coff, norm_weight=None, **_):
        if self.module is None:
            self.build(wkv, wgate, ape, coff, norm_weight)
        (batch, length, _), start = x.shape, 0 if start_pos is None else int(start_pos[0])
        counts = torch.arange(start + length + 1).expand(batch, -1)
        every_row, _ = self.module(self.tensor(x), None, counts[:, start:-1], counts, cache=self.cache)
        first, stop = start // cmp_ratio, (start + length) // cmp_ratio
        rows = self.pooled[:, : stop - first] if norm_weight is None else every_row[:, 0, first:stop]
        return {"cmp_kv": torch.nn.functional.pad(rows, (0, 0, 0, -(-length // cmp_ratio) - (stop - first)))}


@pytest.fixture(params=["pooled", "rope"])
def golden(request, shape, chunked):
    counts = CHUNKS[shape] if chunked else [sum(CHUNKS[shape]) + 3]
    starts = np.cumsum([0, *counts])
    calls = "/".join(f"0:{start}+{count},1:{start}+{count}" for start, count in zip(starts, counts, strict=False))
    fields = {"layout": "BSH", "head_dim": 512, "exit": request.param, "rotary_mode": 2, "calls": calls}
    return cr.generate("serve_resume", **fields, **SHAPES[shape])


pytestmark = [pytest.mark.parametrize("shape", SHAPES), pytest.mark.parametrize("chunked", [False, True])]


def test_float32_passes_but_not_without_yarn(golden):
    without = cr.check(golden, call_backend(HuggingFace(torch.float32, yarn=False), golden), only="cmp_kv")
    assert named(without) == (["rope_without_yarn"] if golden.case.exit == "rope" else []), without
    report = cr.check(golden, call_backend(HuggingFace(torch.float32), golden), only="cmp_kv")
    assert report.passed and not report.unjudged, report


def test_bfloat16_passes_only_with_its_roundings_allowed(golden):
    results = call_backend(HuggingFace(torch.bfloat16), golden)
    report = cr.check(golden, results, only="cmp_kv")
    assert report.failures and not report.diagnosis.faults
    allow = "projections,softmax,products"
    if report.failures[0].call == 0:  # later, the history in its own cache is not known
        assert f"use --allow {allow}" in str(report)
    report = cr.check(golden, results, only="cmp_kv", allow=allow)
    if golden.case.exit == "rope" and golden.case.cmp_ratio == 128:  # the norm spreads 3·128 roundings over the row
        assert report.verdict == "INCONCLUSIVE" and "the roundings that --allow accepts add up" in str(report)
    else:
        assert report.passed and not report.unjudged, report

import json
import platform
import subprocess
import sys

import pytest
import torch
from torch import nn

from calibserve.models.engines.openvino_cpu import has_bfloat16
from calibserve.models.engines.selection import disagreement
from calibserve.models.hardware import has_fast_bfloat16
from calibserve.models.quantization.statistics import write_quantization
from calibserve.models.quantization.tuning import measure_inputs
from calibserve.models.sampling.graph_export import export_graph
from calibserve.models.sampling.sampler import MAX_ELEMENTS
from support import ROOT
from support.networks import PIXELS, sample, with_module
from support.server import clean_environment

DEFAULTS = {"engine": "auto", "precision": "auto"}


def network():
    return with_module(nn.Dropout(0.3))


@pytest.fixture(scope="module")
def int8_file(tmp_path_factory):
    graph = export_graph(sample(network(), engine="plain").network)
    file = tmp_path_factory.mktemp("int8") / "int8.json"
    write_quantization(measure_inputs(graph, torch.from_numpy(PIXELS)), file)
    return file


@pytest.mark.filterwarnings("error::DeprecationWarning", "error::FutureWarning")
def test_the_default_gives_the_same_bits_in_any_batch_and_with_any_threads():
    """It also fails if a library drops or deprecates what the conversion needs, where users would only be slower."""
    if not has_fast_bfloat16(torch.device("cpu")):
        pytest.skip("the processor has no bfloat16")
    default = sample(network(), **DEFAULTS)
    assert (default.engine_name, default.precision) == ("openvino", "bfloat16")
    samples = default(PIXELS)
    assert 1e-4 < disagreement(samples, sample(network(), engine="plain")(PIXELS)) < 0.02

    command = sample(network(), **DEFAULTS, threads=1, expected_images=1)
    for actual, expected in zip(command(PIXELS[4:5]), samples, strict=True):
        assert torch.equal(actual, expected[4:5])


@pytest.mark.parametrize("in_int8", [False, True])
def test_passes_that_do_not_fit_in_one_graph_run_in_windows(monkeypatch, int8_file, in_int8):
    monkeypatch.setitem(MAX_ELEMENTS, "cpu", 256)  # Four passes at a time.
    chunked = sample(network(), int8_file if in_int8 else None, engine="openvino", precision="auto")
    assert len(chunked._chosen.engine.chunking.windows) == 2
    assert (chunked.precision == "float32") == (not in_int8 and not has_bfloat16())
    assert disagreement(chunked(PIXELS), sample(network(), engine="plain")(PIXELS)) < 0.05
    assert torch.equal(chunked(PIXELS[4:5]).logits, chunked(PIXELS).logits[4:5])


def test_few_images_take_the_plain_path_in_float32():
    assert sample(network(), engine="auto", expected_images=1).engine_name == "plain"


ON_AN_OLD_PROCESSOR = """
import json, pathlib, sys

connections = []
sys.addaudithook(lambda event, _: connections.append(event) if event.startswith(("socket.c", "socket.geta")) else None)

from torch import nn
from support.networks import PIXELS, sample, with_module

default = sample(with_module(nn.Dropout(0.3)), engine="openvino", precision="auto")
int8 = sample(with_module(nn.Dropout(0.3)), pathlib.Path(sys.argv[1]), engine="openvino")
print(json.dumps({
    "precisions": [default.precision, int8.precision],
    "logits": int8(PIXELS).logits.tolist(),
    "connections": connections,
    "telemetry": [name for name, module in sys.modules.items() if name.startswith("openvino_telemetry") and module],
}))
"""


@pytest.fixture(scope="module")
def fresh_process(tmp_path_factory, int8_file):
    """A process with an empty home folder, on a processor limited to AVX2, which has neither bfloat16 nor VNNI."""
    home = tmp_path_factory.mktemp("home")
    environment = clean_environment(HOME=str(home), XDG_CACHE_HOME=str(home), ONEDNN_MAX_CPU_ISA="AVX2")
    environment.pop("CI", None)  # OpenVINO's telemetry keeps quiet where this is set.
    command = [sys.executable, "-c", ON_AN_OLD_PROCESSOR, int8_file]
    return json.loads(subprocess.check_output(command, cwd=ROOT / "tests", env=environment)), home


def test_nothing_connects_out_or_writes_to_the_home_folder(fresh_process):
    report, home = fresh_process
    assert (report["connections"], report["telemetry"], list(home.iterdir())) == ([], [], [])


@pytest.mark.skipif(platform.machine() != "x86_64", reason="the limit is for x86 processors")
def test_an_old_processor_takes_float32_and_gives_an_int8_model_the_same_answers(fresh_process, int8_file):
    report, _ = fresh_process
    assert report["precisions"] == ["float32", "int8"]
    here = sample(network(), int8_file, engine="openvino")(PIXELS).logits
    assert (torch.tensor(report["logits"]) - here).abs().mean() < 1e-3 * here.std()

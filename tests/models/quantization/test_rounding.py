import pytest
import torch
from torch import nn

from calibserve.models.engines.selection import disagreement
from calibserve.models.errors import ModelError
from calibserve.models.loading.classifier import probe_images
from calibserve.models.quantization.rounding import quantize_graph
from calibserve.models.quantization.statistics import read_quantization, write_quantization
from calibserve.models.quantization.tuning import measure_inputs, propose_quantizations
from calibserve.models.sampling.graph_export import export_graph
from support.networks import PIXELS, PREPROCESSING, sample

TUNING = torch.from_numpy(probe_images(PREPROCESSING, 48)[16:])


def network(outlier=1):
    """Grouped, signed and bias-free layers. `outlier` scales one channel up and down again, which changes no output."""
    torch.manual_seed(0)
    layers = nn.Sequential(
        *(nn.Conv2d(3, 16, 3, padding="same", bias=False), nn.SiLU()),
        *(nn.Conv2d(16, 32, 3, groups=4), nn.ReLU(), nn.Conv2d(32, 16, 1), nn.ReLU(), nn.Dropout(0.2)),
        *(nn.Flatten(), nn.Linear(576, 6)),
    ).requires_grad_(False)
    layers[2].weight[0] *= outlier
    layers[2].bias[0] *= outlier
    layers[4].weight[:, 0] /= outlier
    layers[8].weight *= 100
    return layers


@pytest.fixture(scope="module")
def original():
    return sample(network(), engine="plain")


@pytest.fixture(scope="module")
def graph(original):
    return export_graph(original.network)


@pytest.fixture(scope="module")
def layers(graph):
    return measure_inputs(graph, TUNING)


def test_integer_kernels_give_the_rounded_graphs_answers_in_any_batch(original, layers, tmp_path):
    assert {name: each.signed for name, each in layers.items()} == {
        "0.weight": True,
        "2.weight": True,
        "4.weight": False,
        "8.weight": False,
    }
    write_quantization(layers, file := tmp_path / "int8.json")
    int8, simulated = sample(network(), file, engine="auto", expected_images=1), sample(network(), file)
    assert (int8.precision, simulated.precision) == ("int8", "float32")
    assert int8.fingerprint != original.fingerprint
    assert 1e-3 < disagreement(int8(PIXELS), original(PIXELS)) < 0.1
    assert (int8(PIXELS).logits - simulated(PIXELS).logits).abs().mean() < 2e-3 * original(PIXELS).logits.std()
    assert torch.equal(int8(PIXELS[2:3]).logits, int8(PIXELS).logits[2:3])

    kernels = int8._chosen.engine._requests[1].get_compiled_model().get_runtime_model().get_ops()
    facts = [(each.rt_info["layerType"].astype(str), each.rt_info["runtimePrecision"].astype(str)) for each in kernels]
    assert {precision for kind, precision in facts if kind in ("Convolution", "FullyConnected")} == {"u8"}
    with pytest.raises(ModelError, match="int8 model.*plain"):
        sample(network(), file, engine="plain")


@torch.no_grad()
def test_the_bias_makes_up_for_rounding_the_weights(graph, layers):
    def mean_error(statistics):
        outputs = []
        for module in (graph, quantize_graph(graph, {"8.weight": statistics})):
            torch.manual_seed(0)
            outputs.append(module(TUNING)[0].mean(0))
        return (outputs[1] - outputs[0]).norm()

    uncorrected = layers["8.weight"].model_copy(update={"means": (0.0,) * 576})
    assert mean_error(layers["8.weight"]) < mean_error(uncorrected) / 2


def test_the_most_sensitive_layer_is_the_first_to_stay_in_floating_point():
    graph = export_graph(sample(network(outlier=1000), engine="plain").network)
    proposals = list(propose_quantizations(graph, TUNING))
    assert [(len(layers), in_float[:1]) for layers, in_float in proposals] == [
        (4, []),
        (3, ["4.weight"]),
        (2, ["4.weight"]),
    ]


def test_a_file_that_is_damaged_or_for_another_network_is_refused(graph, layers, tmp_path):
    (file := tmp_path / "int8.json").write_text('{"format": 1, "layers": {"0.weight": {"limit": -1}}}')
    with pytest.raises(ModelError, match="damaged"):
        read_quantization(file)
    for wrong in ({"other.weight": layers["0.weight"]}, {"4.weight": layers["0.weight"]}):
        with pytest.raises(ModelError, match="does not fit"):
            quantize_graph(graph, wrong)

"""pytorch-ood's detectors on the bundled network, with dropout off and the peer's own default settings."""

import torch
from pytorch_ood import detector as peer
from torch import nn

from calibserve.models.loading.classifier import Classifier
from calibserve.models.loading.model import load_model

BATCH = 50


@torch.no_grad()
def peer_scores(fitted, labels, sets):
    """Fit each detector on the pixels `fitted`. Returns its scores for each of the sets of pixels, by detector."""
    model = load_model()
    network, normalise = model.network.eval(), Classifier(model.network, model.preprocessing).normalise
    stem, linear = network.stem, network.head[-1]
    stages = [stem[:2], stem[2:5], stem[5:7], stem[7:], network.blocks]

    # Gram has to run the network itself. Hooks keep each stage's pooled output from that run for the other detectors.
    pooled = [[] for _ in stages]
    for stage, outputs in zip(stages, pooled, strict=True):
        stage.register_forward_hook(lambda _, __, output, outputs=outputs: outputs.append(output.mean((2, 3))))

    def batches(pixels):
        for outputs in pooled:
            outputs.clear()
        return (normalise(each) for each in torch.from_numpy(pixels).split(BATCH))

    torch.manual_seed(0)
    gram = peer.Gram(network.head, stages, len(model.labels)).to("cpu")
    gram.fit(list(zip(batches(fitted), labels.split(BATCH), strict=True)))
    layers = [torch.cat(each) for each in pooled]
    multi = peer.MultiMahalanobis(stages).fit_structured(layers, labels)
    on_features = {
        "Mahalanobis": peer.Mahalanobis(None),
        "RMD": peer.RMD(None),
        "KNN": peer.KNN(None),
        "ViM": peer.ViM(None, linear.in_features // 2, linear.weight, linear.bias),
        "NNGuide": peer.NNGuide(None, linear),
        "SHE": peer.SHE(None, linear),
        "fDBD": peer.fDBD(nn.Identity(), linear),
        "NCI": peer.NCI(nn.Identity(), linear),
    }
    for detector in on_features.values():
        detector.fit_features(layers[-1], labels)
    on_logits = {name: getattr(peer, name)(None) for name in ("MaxSoftmax", "MaxLogit", "EnergyBased", "GEN")}

    scores = {name: {} for name in ("Gram", "MultiMahalanobis", *on_features, *on_logits)}
    for kind, pixels in sets.items():
        scores["Gram"][kind] = torch.cat([gram.predict(each) for each in batches(pixels)])
        by_batch = zip(*pooled, strict=True)
        scores["MultiMahalanobis"][kind] = torch.cat([multi.predict_structured(list(each)) for each in by_batch])
        for name, detector in on_features.items():
            scores[name][kind] = torch.cat([detector.predict_features(each) for each in pooled[-1]])
        for name, detector in on_logits.items():
            scores[name][kind] = detector.predict_logits(linear(torch.cat(pooled[-1])))
    return scores

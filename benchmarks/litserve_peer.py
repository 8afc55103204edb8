"""The bundled network as one would serve it without calibserve: LitServe with batching, and torch-uncertainty."""

import base64
import io
import sys

import litserve
import numpy as np
import torch
from PIL import Image
from torch_uncertainty.methods import mc_dropout

from calibserve.models.images.preprocessing import Normalise
from calibserve.models.loading.model import load_model

PASSES = 32


class McDropout(litserve.LitAPI):
    def setup(self, device):
        model = load_model()
        self.network, self.normalise = mc_dropout(model.network, PASSES).eval(), Normalise(model.preprocessing)

    def decode_request(self, request):
        image = Image.open(io.BytesIO(base64.b64decode(request["images"][0]))).convert("RGB")
        return torch.tensor(np.asarray(image.resize((32, 32))))

    def batch(self, inputs):
        return torch.stack(inputs)

    @torch.inference_mode()
    def predict(self, pixels):
        logits = self.network(self.normalise(pixels).contiguous())
        return logits.view(PASSES, len(pixels), -1).softmax(-1).mean(0)

    def encode_response(self, probabilities):
        return {"probabilities": probabilities.tolist(), "entropy": torch.special.entr(probabilities).sum().item()}


if __name__ == "__main__":
    api = McDropout(max_batch_size=int(sys.argv[2]), batch_timeout=0.001, api_path="/v1/predict")
    server = litserve.LitServer(api, accelerator="cpu", timeout=False, healthcheck_path="/readyz")
    server.run(host="127.0.0.1", port=int(sys.argv[1]), log_level="warning", generate_client_file=False)

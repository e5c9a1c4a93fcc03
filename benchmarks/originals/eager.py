"""ResNet-50 and BERT-base with random weights, in eager PyTorch on a GPU.

python -m benchmarks.originals.eager NAME FOLDER

Writes the model as ONNX, with samples and their answers, and prints the median seconds of a run.
"""

import statistics
import sys
import time
from pathlib import Path

import numpy as np
import torch
from torch import nn

from benchmarks.originals import CASES
from benchmarks.originals.torchscript import IMAGE, ResNet50

MODEL = "model.onnx"
TOKENS, SAMPLES, RUNS = 128, 16, 300


class Bert(nn.Module):
    def __init__(self) -> None:
        from transformers import BertConfig, BertModel

        super().__init__()
        self.encoder = BertModel(BertConfig(), add_pooling_layer=False)

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> torch.Tensor:
        return self.encoder(input_ids=input_ids, attention_mask=attention_mask)[0]


def main(name: str, folder: Path) -> None:
    torch.manual_seed(0)
    if name == "resnet50":
        model, inputs, free = ResNet50(), {"x": torch.randn(SAMPLES, *IMAGE)}, {0: "rows"}
    else:
        ids = torch.randint(1000, 30000, (SAMPLES, TOKENS))
        mask = (torch.arange(TOKENS) < torch.randint(TOKENS // 2, TOKENS, (SAMPLES, 1))).long()
        model, inputs = Bert(), {"input_ids": ids, "attention_mask": mask}
        free = {0: "rows", 1: "tokens"}
    torch.onnx.export(
        model.eval(),
        tuple(tensor[:2] for tensor in inputs.values()),
        folder / MODEL,
        input_names=list(inputs),
        output_names=["y"],
        dynamic_axes=dict.fromkeys(inputs, free),
        opset_version=17,
        dynamo=False,
    )
    with torch.inference_mode():
        np.savez(folder / CASES, y=model(**inputs), **inputs)
        model.cuda()
        # Its tensors stay on the GPU, while the engine's time includes copying them both ways.
        row = {key: tensor[:1].cuda() for key, tensor in inputs.items()}
        seconds = []
        for _ in range(RUNS):
            start = time.perf_counter()
            model(**row)
            torch.cuda.synchronize()
            seconds.append(time.perf_counter() - start)
    print(statistics.median(seconds), torch.cuda.get_device_name(), torch.__version__, sep="|")


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]))

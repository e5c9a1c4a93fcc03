"""Trains digits.onnx and writes digits.request.json. Run it with `.venv/bin/python`.

The data is scikit-learn's copy of "Optical Recognition of Handwritten Digits" by E. Alpaydin and
C. Kaynak (UCI Machine Learning Repository, CC BY 4.0): 8x8 images with values from 0 to 16.
"""

import json
from pathlib import Path

import numpy as np
import onnx
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

GRAPH = """
<ir_version: 10, opset_import: ["" : 21]>
digits (float[N, 8, 8] image) => (int64[N] digit, float[N, 10] probabilities) {
    [flatten] pixels = Flatten(image)
    [hidden] sums = Gemm(pixels, hidden_weight, hidden_bias)
    [relu] features = Relu(sums)
    [score] scores = Gemm(features, score_weight, score_bias)
    [softmax] probabilities = Softmax(scores)
    [pick] digit = ArgMax <axis = 1, keepdims = 0> (scores)
}
"""


def main() -> None:
    pixels, digits = load_digits(return_X_y=True)
    train_x, test_x, train_y, test_y = train_test_split(pixels, digits, random_state=0)
    network = MLPClassifier(64, alpha=1.0, max_iter=1000, random_state=0).fit(train_x, train_y)
    print(f"accuracy on {len(test_y)} held-out images: {network.score(test_x, test_y):.3f}")

    model = onnx.parser.parse_model(GRAPH)
    layers = zip(("hidden", "score"), network.coefs_, network.intercepts_, strict=True)
    for layer, weight, bias in layers:
        for name, values in ((f"{layer}_weight", weight), (f"{layer}_bias", bias)):
            tensor = onnx.numpy_helper.from_array(values.astype(np.float32), name)
            model.graph.initializer.append(tensor)
    folder = Path(__file__).parent
    onnx.save(model, folder / "digits.onnx")

    seven = test_x[test_y == 7][0].astype(int).reshape(8, 8).tolist()
    rows = ",\n".join(f"  {json.dumps(row)}" for row in seven)
    tensor_head = '{"name": "image", "datatype": "FP32", "shape": [1, 8, 8], "data": [['
    (folder / "digits.request.json").write_text(f'{{"inputs": [{tensor_head}\n{rows}\n]]}}]}}\n')


if __name__ == "__main__":
    main()

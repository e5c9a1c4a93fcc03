"""The inference routes that the fast lane answers. Each must be a route of FastAPI's too."""

import re

from tensorkiln.protocols.codec import Body, Codec
from tensorkiln.protocols.oip import OipCodec
from tensorkiln.protocols.tfserving.predict import PredictCodec

FAST_ROUTES: dict[re.Pattern[bytes], type[Codec[Body, Body]]] = {
    re.compile(rb"/v2/models/([\w.-]+)(?:/versions/([\w.-]+))?/infer"): OipCodec,
    re.compile(rb"/v1/models/([\w.-]+)(?:/(?:versions|labels)/([\w.-]+))?:predict"): PredictCodec,
}
"""A path's two groups are the model's name and, if it is there, a version or an alias."""

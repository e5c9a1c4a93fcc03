"""The server that people write by hand: FastAPI with pydantic models."""

import numpy as np
import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.peers.common import HOST, PORT, ROUTE, WORKERS, encode, run


class Tensor(BaseModel):
    name: str
    datatype: str
    shape: list[int]
    data: list[float]


class Question(BaseModel):
    inputs: list[Tensor]


class Answer(BaseModel):
    model_name: str
    outputs: list[Tensor]


app = FastAPI()


# Async, because a plain function would pay for a hand-off to a thread.
@app.post(ROUTE)
async def infer(question: Question) -> Answer:
    x = question.inputs[0]
    return Answer(**encode(run(np.array(x.data, np.float32).reshape(x.shape))))


if __name__ == "__main__":
    uvicorn.run(
        "benchmarks.peers.fastapi_server:app",
        host=HOST,
        port=PORT,
        workers=WORKERS,
        access_log=False,
        proxy_headers=False,
    )

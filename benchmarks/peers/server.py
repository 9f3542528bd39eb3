"""A plain FastAPI route around sentence-transformers."""

import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel

from benchmarks.peers import encoders


class Rows(BaseModel):
    rows: list[dict[str, str]]


def main(port: str, precision: str) -> None:
    app, encode = FastAPI(), encoders.sentence_transformers(precision, "cpu")

    @app.post("/in-threads")
    def predict(body: Rows) -> dict[str, list[int]]:
        vectors = encode([row["text"] for row in body.rows])
        return {"predictions": vectors.argmax(1).tolist()}

    @app.post("/one-at-a-time")
    async def predict_in_the_loop(body: Rows) -> dict[str, list[int]]:
        return predict(body)

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])

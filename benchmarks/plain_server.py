"""The peer of benchmarks.serving: a plain FastAPI route around sentence-transformers."""

import sys

import uvicorn
from fastapi import FastAPI
from pydantic import BaseModel
from sentence_transformers import SentenceTransformer


class Rows(BaseModel):
    rows: list[dict[str, str]]


def main(port: str, dtype: str) -> None:
    name = "sentence-transformers/all-MiniLM-L6-v2"
    app, model = FastAPI(), SentenceTransformer(name, device="cpu", model_kwargs={"dtype": dtype})

    @app.post("/in-threads")
    def predict(body: Rows) -> dict[str, list[int]]:
        vectors = model.encode([row["text"] for row in body.rows], show_progress_bar=False)
        return {"predictions": vectors.argmax(1).tolist()}

    @app.post("/one-at-a-time")
    async def predict_in_the_loop(body: Rows) -> dict[str, list[int]]:
        return predict(body)

    uvicorn.run(app, port=int(port), log_level="warning")


if __name__ == "__main__":
    main(*sys.argv[1:])

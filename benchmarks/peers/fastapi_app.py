"""The model behind plain FastAPI, with no pydantic on the way."""

import asyncio
from concurrent.futures import ThreadPoolExecutor

from fastapi import FastAPI, Request, Response
from served_model import ROUTE, SPEAKS_JSON, ServedModel

app = FastAPI()
model = ServedModel()
one_at_a_time = ThreadPoolExecutor(max_workers=1)


@app.post(ROUTE)
async def infer(request: Request) -> Response:
    rows = [model.decode(await request.body())]
    if SPEAKS_JSON:  # only the tiny model does, and it takes less time than a hop to a thread
        (output,) = model.run(rows)
    else:
        (output,) = await asyncio.wrap_future(one_at_a_time.submit(model.run, rows))
    return Response(model.encode(output))

"""Prints what kserve's clients get from a model that doubles: URL GRPC_ADDRESS MODEL.

Run by the Python that `make kserve` installs.
"""

import asyncio
import json
import sys

import httpx
import numpy as np
from kserve import InferenceGRPCClient, InferenceRESTClient, InferInput, InferRequest, RESTConfig
from kserve.protocol.infer_type import RequestedOutput

ROWS = np.array([[1, 2, 3], [4, 5, 6]], np.float32)


def request(model, is_binary):
    x = InferInput("x", list(ROWS.shape), "FP32")
    x.set_data_from_numpy(ROWS, binary_data=is_binary)
    y = RequestedOutput("y", {"binary_data": is_binary})
    return InferRequest(model, [x], "7", parameters={"mode": "latency"}, request_outputs=[y])


async def refusal(call):
    try:
        await call
    except httpx.HTTPStatusError as error:
        return str(error)


async def main(url, grpc_address, model):
    seen = {}
    async with InferenceRESTClient(RESTConfig(protocol="v1")) as v1:
        seen["v1"] = {
            "health": [await v1.is_server_live(url), await v1.is_model_ready(url, model)],
            "rows": [(await v1.infer(url, {"instances": ROWS.tolist()}, model))["predictions"]],
            "refusal": await refusal(v1.infer(url, {"instances": [[1]]}, "nobody")),
        }
    async with InferenceRESTClient(RESTConfig(protocol="v2")) as v2:
        answers = [await v2.infer(url, request(model, binary), model) for binary in (True, False)]
        seen["v2"] = {
            "health": [
                await v2.is_server_live(url),
                await v2.is_server_ready(url),
                await v2.is_model_ready(url, model),
                not await v2.is_model_ready(url, "nobody"),
            ],
            "rows": [answer.outputs[0].as_numpy().tolist() for answer in answers],
            "modes": [answer.parameters["mode"] for answer in answers],
            "refusal": await refusal(v2.infer(url, request("nobody", False), "nobody")),
        }
    async with InferenceGRPCClient(grpc_address) as rpc:
        answers = [await rpc.infer(request(model, binary)) for binary in (True, False)]
        seen["grpc"] = {
            "health": [await rpc.is_server_live(), await rpc.is_model_ready(model)],
            "rows": [answer.outputs[0].as_numpy().tolist() for answer in answers],
        }
    print(json.dumps(seen))


if __name__ == "__main__":
    asyncio.run(main(*sys.argv[1:]))

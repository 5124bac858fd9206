"""Well-known language models on a real server, against Transformers: `make test-hub`."""

from functools import partial

import pytest

from tests.libraries import torch, transformers
from tests.live import at_once, running
from tests.uploads import push

pytestmark = pytest.mark.slow

TOKENS = 32
STORY = "The lighthouse keeper wrote down the weather every morning, and then he fed the gulls. "
PROMPTS = [
    "The capital of France is",
    "def fibonacci(n):\n    ",
    "In 1969, 3 men flew 384,400 km to",
    "Zażółć gęślą jaźń. 你好，世界! 🐈🐈🐈",  # noqa: RUF001
    f"{STORY * 30}One day,",  # longer than a step
    f"{STORY * 30}His daughter",  # which shares that prefix
]
CHATS = [
    [("user", "Why is the sky blue?")],
    [("system", "Answer in one word."), ("user", "What is 12 times 12?")],
    [("user", "My name is Żaneta."), ("assistant", "Hello!"), ("user", "Repeat my name, and 🐈.")],
]


def continued(source, requests):
    """For each request, the count of its prompt's tokens and Transformers' text after it."""
    torch.set_num_threads(1)  # on a busy machine, its threads wait for each other at every layer
    model = transformers.AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
    # The class that the model names may rebuild its tokenizer.json. Duolane runs that file.
    tokenizer = transformers.PreTrainedTokenizerFast.from_pretrained(source)
    for request in requests:
        if "messages" in request:
            given = tokenizer.apply_chat_template(
                request["messages"], add_generation_prompt=True, return_tensors="pt"
            )
        else:
            given = tokenizer(request["prompt"], return_tensors="pt")
        ids, mask = given["input_ids"], given["attention_mask"]
        made = model.generate(ids, attention_mask=mask, max_new_tokens=TOKENS, do_sample=False)
        yield ids.shape[1], tokenizer.decode(made[0, ids.shape[1] :], skip_special_tokens=True)


def ask(server, request):
    path = "/v1/chat/completions" if "messages" in request else "/v1/completions"
    options = {"model": "model", "temperature": 0, "max_tokens": TOKENS}
    response = server.post(path, json=request | options)
    assert response.status_code == 200, response.text
    [choice], usage = response.json()["choices"], response.json()["usage"]
    text = choice["message"]["content"] if "messages" in request else choice["text"]
    return usage["prompt_tokens"], text


@pytest.mark.parametrize(
    ("source", "chats"),
    [("HuggingFaceTB/SmolLM2-135M-Instruct", CHATS), ("distilbert/distilgpt2", [])],
    ids=["SmolLM2", "distilgpt2"],
)
def test_the_text_at_temperature_0_is_that_of_transformers(tmp_path, source, chats):
    requests = [{"prompt": prompt} for prompt in PROMPTS]
    requests += [{"messages": [{"role": r, "content": c} for r, c in chat]} for chat in chats]
    expected = list(continued(source, requests))
    with running(tmp_path / "data") as server:
        done = push(server.url, "model", f"hf:{source}")
        assert done.returncode == 0, done.stderr
        print(f"\n{done.stderr}{done.stdout}")
        # Together first, while no prefix is cached.
        assert at_once([partial(ask, server, request) for request in requests]) == expected
        assert [ask(server, request) for request in requests] == expected
        generation = server.get("/models/model").json()["generation"]
        assert generation["backend"] == "opencl", generation

"""A server that answers at once, with replies in vLLM's shape. It prints its URL."""

import socket

import msgspec
from aiohttp import web

from tests.support.simulation.words import WordModel

# A large, idle server's. They make Loomwork measure its trees, as it does on a real one.
METRICS = """vllm:num_requests_waiting 0
vllm:cache_config_info{block_size="16",num_gpu_blocks="100000"} 1
"""


def main() -> None:
    model = WordModel()

    async def answer(request: web.Request) -> web.Response:
        if request.path == "/metrics":
            return web.Response(text=METRICS)
        body = msgspec.json.decode(await request.read() or b"{}")
        if request.path == "/v1/completions":
            reply, _ = model.complete(body)
        elif request.path == "/v1/chat/completions":
            reply, _ = model.complete({"prompt": [""], "max_tokens": body["max_completion_tokens"]})
            [choice] = reply["choices"]
            choice["message"] = {"role": "assistant", "content": choice.pop("text")}
        elif (reply := model.answer_at_once(request.path, body)) is None:
            raise web.HTTPNotFound
        return web.json_response(body=msgspec.json.encode(reply))

    app = web.Application(client_max_size=2**28)
    app.router.add_route("*", "/{path:.*}", answer)
    with socket.create_server(("127.0.0.1", 0), backlog=1024) as listener:
        print(f"http://127.0.0.1:{listener.getsockname()[1]}", flush=True)
        web.run_app(app, sock=listener, print=None, access_log=None)


if __name__ == "__main__":
    main()

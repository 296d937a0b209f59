"""A user's HTTP server. `python http_server.py FOLDER`: files in FOLDER make it misbehave."""

import asyncio
import os
import sys
from pathlib import Path

from aiohttp import web

FOLDER = Path(sys.argv[1])


async def until_there_is(name):
    while not (FOLDER / name).exists():
        await asyncio.sleep(0.02)


async def health(request):
    return web.Response(status=500 if (FOLDER / f"sick-{os.getpid()}").exists() else 200)


async def stream(request):
    await (response := web.StreamResponse()).prepare(request)
    await response.write(b"first\n")
    await until_there_is("go-on")
    if "dies" in request.query:
        os._exit(1)
    await response.write(b"second\n")
    return response


async def socket(request):
    await (link := web.WebSocketResponse(protocols=["b"])).prepare(request)
    async for message in link:
        if message.data == "bye":
            await link.close(code=4001)
        else:
            await (link.send_str if isinstance(message.data, str) else link.send_bytes)(
                message.data * 2
            )
    return link


async def echo(request):
    length = sum([len(chunk) async for chunk in request.content.iter_any()])
    if "waits" in request.query:
        (FOLDER / f"waiting-{os.getpid()}").touch()
        await until_there_is(request.query["waits"])
    about = {"pid": os.getpid(), "path": request.raw_path, "length": length}
    about |= {"headers": dict(request.headers), "variables": dict(os.environ)}
    response = web.json_response(about, status=201)
    response.headers.extend([("Set-Cookie", "a=1"), ("Set-Cookie", "b=2")])
    return response


if (FOLDER / "broken").exists():
    sys.exit("no such model")
app = web.Application()
app.add_routes([web.get("/health", health), web.get("/stream", stream), web.get("/ws", socket)])
app.router.add_route("*", "/{rest:.*}", echo)
web.run_app(app, host=os.environ["HOST"], port=int(sys.argv[2]), shutdown_timeout=0.1)

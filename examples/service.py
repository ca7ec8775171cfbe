"""An aiohttp service, and a client that tries it: `python examples/service.py`.

GET  /models/NAME    streams a model into the response, as a file that `torch.load` opens
PUT  /records/NAME   stores the TFRecord file in the request's body, if all of it is sound
"""

import asyncio
import tempfile
from pathlib import Path

import aiohttp
import numpy as np
from aiohttp import web

import aiocontainer as ac


async def make_app(folder, names):
    limits = ac.Limits(concurrency=16, memory=64 << 20)  # for all that the service does
    restored = await asyncio.gather(*(ac.load(folder / f"{name}.pt", limits=limits) for name in names))
    models = dict(zip(names, restored, strict=True))

    async def download(request):
        async def write(data):
            await response.write(bytes(data))  # the view is only lent, and a transport may keep what it is given

        if request.match_info["name"] not in models:
            raise web.HTTPNotFound
        response = web.StreamResponse(headers={"Content-Type": "application/octet-stream"})
        await response.prepare(request)
        await ac.save(models[request.match_info["name"]], write, limits=limits)
        return response

    async def upload(request):
        path, count = folder / f"{request.match_info['name']}.tfrecord", 0
        try:
            async with (
                ac.TFRecordReader(request.content.iter_any(), max_record_size=16 << 20, limits=limits) as reader,
                ac.TFRecordWriter(path, overwrite=False, limits=limits) as writer,
            ):
                async for records in reader.batches(4):
                    await writer.write_many(records)
                    count += len(records)
        except ac.FormatError as error:
            raise web.HTTPBadRequest(text=str(error)) from None
        except FileExistsError:
            raise web.HTTPConflict from None
        return web.json_response({"records": count})

    app = web.Application()
    app.add_routes([web.get("/models/{name}", download), web.put("/records/{name:[a-z0-9_-]{1,64}}", upload)])
    return app


async def try_it(client, folder):
    async with client.get("/models/large") as reply:
        state = await ac.load(reply.content.iter_any())
    print(f"downloaded {state['weight'].size} weights")

    async with ac.TFRecordWriter(folder / "local", compression="gzip") as writer:
        await writer.write_columns({"label": np.arange(1000)})
    body = await asyncio.to_thread((folder / "local").read_bytes)
    for name, data in ("whole", body), ("cut", body[:-20]):
        async with client.put(f"/records/{name}", data=data) as reply:
            print(f"upload of a {name} file: {reply.status} {await reply.text()}")
    print("stored:", *(path.name for path in folder.glob("*.tfrecord*")))


async def main(folder):
    sizes = {"small": 1 << 10, "medium": 1 << 18, "large": 1 << 22}
    for name, size in sizes.items():
        await ac.save({"weight": np.ones(size, np.float32)}, folder / f"{name}.pt")
    runner = web.AppRunner(await make_app(folder, sizes))
    await runner.setup()
    try:
        await web.TCPSite(runner, "127.0.0.1", 0).start()
        async with aiohttp.ClientSession(f"http://127.0.0.1:{runner.addresses[0][1]}") as client:
            await try_it(client, folder)
    finally:
        await runner.cleanup()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as temporary:
        asyncio.run(main(Path(temporary)))

import asyncio
import threading
from contextlib import contextmanager

import openai

from saltus.serve import access
from saltus.serve.server import Server


@contextmanager
def serve_in_thread(served, key=None):
    listener, stop = access.listen("127.0.0.1", 0), threading.Event()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}/v1"

    async def work():
        task = asyncio.create_task(Server(lambda: served, key=key).run(listener))
        await asyncio.to_thread(stop.wait)
        task.cancel()
        await asyncio.wait([task])

    (thread := threading.Thread(target=served.engine.run, args=(work(),))).start()
    try:
        with openai.OpenAI(base_url=url, api_key=key or "none", max_retries=0, timeout=60) as client:
            yield client
    finally:
        stop.set()
        thread.join()
